"""The guard's connection to the supervisor."""
