"""Finding the change that fixes a run."""
