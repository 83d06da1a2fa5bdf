"""The client of the supervisor's API."""
