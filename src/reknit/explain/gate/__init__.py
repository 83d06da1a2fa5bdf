"""The gate for CI: limits on a scan, and its comparison with a baseline. What is unknown passes neither."""
