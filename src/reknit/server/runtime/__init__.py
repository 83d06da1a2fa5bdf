"""The supervisor's process: listeners, reloading, retention and metrics."""
