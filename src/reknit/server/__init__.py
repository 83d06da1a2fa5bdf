"""The supervisor's one port: the API, OTLP and the lease poll."""
