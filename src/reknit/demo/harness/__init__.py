"""What the demos share: child processes, loopback servers and the chat format."""
