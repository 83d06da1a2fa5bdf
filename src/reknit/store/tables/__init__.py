"""The schema's tables."""
