"""A gateway in this process, a simulated provider behind it, and recorded conversations to replay."""
