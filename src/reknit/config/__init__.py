"""The YAML configuration."""
