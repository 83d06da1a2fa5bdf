"""Recorded telemetry, replayed through the real detectors and policy on a clock of its own."""
