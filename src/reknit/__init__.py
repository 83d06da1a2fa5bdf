"""Reknit makes AI agents heal themselves, and proves by measurement that it worked."""
