"""All that runs inside the agent's process."""
