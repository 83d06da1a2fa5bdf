"""The guard's traces, logs and metrics, on their way out over OTLP."""
