"""A simulated search service, over an invented archive of depth surveys."""

import random
from dataclasses import dataclass

from reknit.demo.harness.serving import Reply, refusal
from reknit.demo.research.conditions import Conditions, chance, station

_APPENDIX = " The line was checked against the tide gauge before and after each sounding." * 20


@dataclass(frozen=True, slots=True)
class Query:
    text: str
    limit: int


class Archive:
    def __init__(self, *, abstracts: bool) -> None:
        """`abstracts` keeps documents short, for a model that charges real time or money."""
        self._appendix = "" if abstracts else _APPENDIX

    def search(self, query: Query, conditions: Conditions) -> Reply:
        if random.random() < conditions.search_errors:
            return refusal(503, "a search shard is unavailable")
        return self.snapshot(query, conditions)

    def snapshot(self, query: Query, conditions: Conditions) -> Reply:
        """Last night's copy of the index, which is always up."""
        first = int(station(query.text) or 1000)
        flooded = chance("flooded", first) < conditions.flooded_queries
        matches = 15 if flooded else 1 + int(8 * chance("matches", first))
        return 200, [self._document(first + rank) for rank in range(min(matches, query.limit))]

    def _document(self, number: int) -> str:
        depth = 20 + int(900 * chance("depth", number))
        return f"Survey station {number} recorded a depth of {depth} metres.{self._appendix}"
