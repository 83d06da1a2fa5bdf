"""A first reknit.yaml, worked out from recorded telemetry."""
