"""All that can go wrong around the crew. The defaults are a healthy day."""

import re
from dataclasses import dataclass
from hashlib import blake2b


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    """The state of the simulated world, which faults change."""

    # The search service
    search_errors: float = 0.02  # the share of requests
    flooded_queries: float = 0.0  # the share that match 15 documents
    # The model provider
    overloaded_model: str | None = None
    slow_model: str | None = None
    gateway_stuck: bool = False
    # The crew's own release, which it picks up while running
    orchestrator_prompt: str = "v1"
    searcher_prompt: str = "v1"
    summarizer_prompt: str = "v1"
    summarizer_model: str = "gpt-4o-mini"
    odd_collection: str = "surveys"  # where the answers about odd-numbered stations are filed


def station(text: str) -> str | None:
    """The survey station that a question, a query or a document is about."""
    found = re.search(r"\b\d{4}\b", text)
    return found[0] if found else None


def chance(*key: object) -> float:
    """A number from 0 to 1 that is always the same for one key, so that the same request fares the same."""
    return int.from_bytes(blake2b(repr(key).encode(), digest_size=8).digest()) / 2**64
