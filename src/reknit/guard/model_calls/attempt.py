"""How a request is to be sent this time."""

from typing import NamedTuple


class Attempt(NamedTuple):
    """The ways in which a call differs from the first try at its request, because of how earlier tries ended."""

    trim_to: int | None = None  # estimated tokens, after an overflow
    cured: bool = True  # False once the provider has refused what cures changed
    asks_for_usage: bool = True
    least_output: int = 0  # after a cap has cut the answer: more than that, and it takes all that is left
    most_output: int | None = None  # after a cap was refused as too large
