"""The logic of one model call, free of any client library."""
