"""What may stop a run: its budgets, and the rule for loops."""
