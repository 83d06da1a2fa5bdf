"""OTLP requests as records."""
