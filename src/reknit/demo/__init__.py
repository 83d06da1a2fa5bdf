"""A sample crew of agents, the simulated world that it works in, and the faults that `reknit demo` injects."""
