"""A stand-in for SigNoz, and the way to a real one."""
