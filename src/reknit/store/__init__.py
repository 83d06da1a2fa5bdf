"""One schema for telemetry, incidents and leases."""
