"""`reknit demo --scenario gateway`: an agent with no Reknit in it, healed through the gateway."""
