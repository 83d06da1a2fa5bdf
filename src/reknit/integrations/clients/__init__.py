"""The openai, anthropic and groq clients."""
