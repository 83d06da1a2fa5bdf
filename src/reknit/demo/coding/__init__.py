"""The rewind demo: a coding crew with a faulty node."""
