"""What the guard and the supervisor both speak: leases, approvals, tokens and attribute names."""
