"""The trial of a cure: its design, its counts and its verdict."""
