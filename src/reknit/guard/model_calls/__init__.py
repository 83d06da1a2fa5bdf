"""The logic of a model call, free of any client library and of I/O. A driver starts at `exchange.ModelExchange`."""
