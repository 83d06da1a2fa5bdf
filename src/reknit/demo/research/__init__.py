"""The default demo: a research crew, its simulated world, and the faults to inject."""
