"""Records, names, measures and statistics. No I/O."""
