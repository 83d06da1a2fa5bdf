"""Scores from a second model, for a sample of runs."""
