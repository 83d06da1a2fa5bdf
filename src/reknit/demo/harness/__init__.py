"""What the demos share: child processes, loopback servers and a simulated reviewer."""
