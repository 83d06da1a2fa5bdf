"""The subprocess that imports the user's graph."""
