"""The guard as a pass-through proxy, for agents in any language: `reknit gateway` and `reknit exec`."""
