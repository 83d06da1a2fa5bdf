"""The models, tools, prompts and knobs that each service has shown, and the configured names that none has."""
