"""LangGraph's runs, nodes and checkpoints."""
