"""What replicas share: the agents that they hear, the leases that they hand out, and calls to the leader."""
