"""The evidence source that lives in Reknit's own database."""
