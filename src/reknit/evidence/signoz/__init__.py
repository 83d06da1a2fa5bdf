"""SigNoz as the evidence source. Telemetry stays there, and is read through `/api/v5/query_range`."""
