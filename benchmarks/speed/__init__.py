"""The supervisor beside Arize Phoenix: idle, ingest, time to a cure under load, and a lease to a fleet."""
