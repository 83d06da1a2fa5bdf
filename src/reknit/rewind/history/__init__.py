"""Reading what a run did from its checkpoints and its telemetry."""
