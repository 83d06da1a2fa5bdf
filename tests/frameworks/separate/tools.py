"""What the tests of single frameworks share."""

from reknit.protocol import names
from tests.guard.fakes import lease


def search(query: str) -> str:
    """Search the manual."""
    return f"Nothing on {query}."


def circuit(tool="search"):
    return lease("break_circuit", target_kind="tool", target=tool)


def in_turn(model, *decisions):
    """Give each decision once, whoever asks, and then answer."""
    left = list(decisions)
    model.decide = lambda request: left.pop(0) if left else "Done."


def agents_of(supervisor, kind):
    return [span[names.AGENT] for span in supervisor.flushed(kind)]


def outcomes(supervisor, kind):
    """For each span of a kind: "ok", "failed", or why it is blameless."""
    return [
        span.attributes.get(names.BLAMELESS, "failed" if span.failed else "ok") for span in supervisor.flushed(kind)
    ]
