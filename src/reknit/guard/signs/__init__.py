"""The rules that give the signs of `protocol.signs`. The live guard, the embedded store and `scan` share them."""
