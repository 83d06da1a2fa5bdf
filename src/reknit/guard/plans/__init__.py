"""Hold a run to its plan: check, ask, checkpoint, roll back."""
