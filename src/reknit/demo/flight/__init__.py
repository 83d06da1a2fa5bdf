"""The plan demo: a travel agent that drifts, is paused, and is rolled back."""
