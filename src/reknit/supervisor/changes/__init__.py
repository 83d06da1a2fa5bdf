"""What changed in each service, and whether its behaviour changed with it."""
