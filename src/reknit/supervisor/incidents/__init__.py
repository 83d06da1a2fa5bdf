"""An incident's record, the policy, and the life of its cures."""
