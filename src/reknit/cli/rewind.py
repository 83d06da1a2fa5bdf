"""`reknit rewind`"""


def rewind() -> None:
    """Replay a LangGraph run, change one decision, and prove the fix."""
