"""Tool calls: the gate that each passes, and the decorator that leads to it."""
