"""SigNoz's alert rules, dashboards and channel, derived from the same measures as detection."""
