"""LangChain's tools and middleware."""
