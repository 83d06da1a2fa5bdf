"""From spans to runs, and from runs to alarms."""
