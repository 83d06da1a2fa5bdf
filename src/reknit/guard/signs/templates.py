"""Which part of a system prompt is the same in every run, whatever time, name or retrieved text is put into it.

A prompt is a set of clauses, and its template is what its prompts have in common. So every process arrives at the
same one, in whatever order it sees them.
"""

import re
from functools import lru_cache
from itertools import filterfalse
from typing import Final, NamedTuple

from reknit.guard.signs.dates import is_dated

Clauses = frozenset[str]

SESSIONS_TO_SETTLE: Final = 8  # in a row that leave a template as it is
_RUNS_FOR_A_SESSION: Final = 8  # more runs of one user say less: they share a name
_MOST_TEMPLATES: Final = 32
_MOST_CANDIDATES: Final = 16
_MOST_DROPPED: Final = 64

_NAMES_AND_NUMBERS: Final = re.compile(r"(?: (?:[A-Z]\S*|\S*[\d@]\S*))+")
_FIRST_CLAUSE: Final = 300  # characters


class Caller(NamedTuple):
    """Who sent a prompt."""

    agent: object  # equal for calls that may share a template
    session: str  # or else the run
    run: str


class _Common:
    """The clauses that some prompts have in common, and the runs that have confirmed them since they last shrank."""

    def __init__(self, clauses: Clauses, caller: Caller, dropped: Clauses = frozenset()) -> None:
        self.clauses = clauses
        self.dropped = dropped  # the latest of those that a later prompt lacked
        self.agent = caller.agent
        self.varies = False  # its prompts have had other clauses too
        self.runs = {caller.run}
        self._sessions = {caller.session}

    def narrow(self, clauses: Clauses, caller: Caller) -> None:
        if not self.clauses <= clauses:
            earlier = self.dropped if len(self.dropped) < _MOST_DROPPED else frozenset()
            self.dropped = earlier | (self.clauses - clauses)
            self.clauses &= clauses
            self.varies = True
            self.runs.clear()
            self._sessions.clear()
        self.runs.add(caller.run)
        self._sessions.add(caller.session)

    def is_settled(self) -> bool:
        repeats = len(self.runs) - len(self._sessions)
        return len(self._sessions) + repeats / _RUNS_FOR_A_SESSION >= SESSIONS_TO_SETTLE


class _Template:
    def __init__(self, clauses: Clauses, varies: bool, dropped: Clauses) -> None:
        self.clauses = clauses
        self.varies = varies
        self.additions: _Common | None = None  # what its latest prompts have had in common besides
        self.dropped = dropped  # clauses that only some of its prompts have had
        self._matched: Clauses | None = None  # the latest prompt that did, which is usually the next one too

    def matches(self, prompt: Clauses) -> bool:
        if prompt is self._matched:
            return True
        if self.clauses <= prompt and (self.varies or not _adds_to(prompt, self.clauses)):
            self._matched = prompt
        return prompt is self._matched


class Templates:
    """The templates of one guard's system prompts. It is for one thread."""

    def __init__(self) -> None:
        self._settled: dict[Clauses, _Template] = {}  # the one that was used last comes last
        self._candidates: list[_Common] = []

    def of(self, text: str, caller: Caller) -> tuple[Clauses, bool]:
        """The clauses of a prompt's template, and whether they are settled."""
        prompt = _clauses(text)
        matching = [template for template in self._settled.values() if template.matches(prompt)]
        if not matching:
            return self._learn(prompt, caller)
        template = max(matching, key=lambda one: len(one.clauses))
        self._settled[template.clauses] = self._settled.pop(template.clauses)
        if template.varies:
            # What was taken for a longer template was a popular document, or a busy user.
            for longer in [clauses for clauses in self._settled if clauses > template.clauses]:
                del self._settled[longer]
            self._watch_for_additions(template, prompt, caller)
        return template.clauses, True

    def _learn(self, prompt: Clauses, caller: Caller) -> tuple[Clauses, bool]:
        candidate = self._candidate_for(prompt, caller)
        if candidate is None:
            candidate = _Common(_undated(prompt), caller)
            self._candidates = [*self._candidates[1 - _MOST_CANDIDATES :], candidate]
        candidate.narrow(prompt, caller)
        candidate.varies = candidate.varies or _adds_to(prompt, candidate.clauses)
        if not candidate.is_settled():
            return candidate.clauses, False
        self._candidates.remove(candidate)
        self._settle(_Template(candidate.clauses, candidate.varies, candidate.dropped))
        return candidate.clauses, True

    def _candidate_for(self, prompt: Clauses, caller: Caller) -> _Common | None:
        """The one with most in common. Two prompts of one run are taken for two steps' own."""
        possible = [
            one
            for one in self._candidates
            if one.agent == caller.agent
            and (one.clauses <= prompt or (caller.run not in one.runs and not one.clauses.isdisjoint(prompt)))
        ]
        return max(possible, key=lambda one: len(one.clauses & prompt), default=None)

    def _watch_for_additions(self, template: _Template, prompt: Clauses, caller: Caller) -> None:
        additions = template.additions
        if additions:
            additions.narrow(prompt, caller)
            template.dropped = additions.dropped
        if additions is None or not additions.clauses:
            template.additions = _Common(prompt - template.clauses, caller, template.dropped)
        elif additions.is_settled():
            template.additions = None
            # A clause that had another name in it before is one user's, however many runs that user has in a row.
            named = set(map(_without_names, template.dropped))
            added = frozenset(one for one in _undated(additions.clauses) if _without_names(one) not in named)
            self._settle(_Template(template.clauses | added, varies=True, dropped=template.dropped))

    def _settle(self, template: _Template) -> None:
        self._settled[template.clauses] = template
        if len(self._settled) > _MOST_TEMPLATES:
            del self._settled[next(iter(self._settled))]


@lru_cache(maxsize=8)
def _clauses(text: str) -> Clauses:
    clauses = text.strip().replace(". ", "\n").replace(", ", "\n").replace(".\n", "\n").removesuffix(".").split("\n")
    # A prompt of one clause with a name in it would otherwise have nothing in common with the next.
    clauses.append(_without_names(clauses[0][:_FIRST_CLAUSE]))
    return frozenset(clauses) - {""}


def _without_names(clause: str) -> str:
    return _NAMES_AND_NUMBERS.sub(" *", clause)


def _undated(clauses: Clauses) -> Clauses:
    return frozenset(filterfalse(is_dated, clauses))


def _adds_to(prompt: Clauses, template: Clauses) -> bool:
    return len(prompt) > len(template) and not all(map(is_dated, prompt - template))
