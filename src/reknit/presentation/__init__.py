"""Statuses and figures as people read them, shared by the commands, the console and the demo."""
