"""The libraries that the guard works inside: a package for each, with its patches and its explicit adapter."""

from reknit.integrations.auto import disabled_patches, install, switched_off

__all__ = ["disabled_patches", "install", "switched_off"]
