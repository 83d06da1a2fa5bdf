"""The agents that are pulling leases."""

import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

from reknit.common.figures import counted
from reknit.common.time import format_duration
from reknit.cures import cures_applied_by
from reknit.protocol.leases import OpenCall, Pull
from reknit.protocol.records import Scope
from reknit.replies import Agent

GONE_AFTER: Final = 25.0  # a guard pulls at least every ten seconds
_SKEW: Final = 30.0  # seconds; more than a slow request explains
_MAX_OPEN_CALLS: Final = 10_000  # that wait for the leader's next turn
_MAX_AGENTS: Final = 20_000
_MAX_PROVIDERS: Final = 200  # of one service


@dataclass(frozen=True, slots=True)
class Presence:
    """What a service's guards have said of it."""

    heard_at: float = 0.0
    left_cleanly: bool = False  # the last of them reported its exit, or left none but its own children
    started_after: float = 0.0  # a run has started since this time
    ended_after: float = 0.0  # a run has ended since this time
    ended_by: float = 0.0  # and that was known by this one
    busy_at: float = 0.0  # when one last had a run under way
    runs_open: int = 0  # in all of them, as each last said
    clock_behind: float = 0.0  # the seconds by which the slowest of their clocks has been
    runs_started: int = 0  # by all of them, while this supervisor has been up
    cures: frozenset[str] = frozenset()  # that any of them has said it can apply
    providers: frozenset[str] = frozenset()  # that any of them has declared
    keeps_sides: bool = False  # any of them can take part in a rollout


class Fleet:
    """What is known of the agents, from their pulls. It is safe across threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._agents = OrderedDict[str, Agent]()  # the longest unheard first
        self._first_heard: dict[str, float] = {}  # of those agents
        self._open_calls = deque[tuple[Scope, OpenCall, float]](maxlen=_MAX_OPEN_CALLS)
        self._left = OrderedDict[str, float]()  # when each reported its exit
        self._presence = OrderedDict[Scope, Presence]()  # the longest unheard first
        self.reports_of_starts = 0

    def __len__(self) -> int:
        return len(self._agents)

    def record(self, pull: Pull, now: float) -> None:
        """Take in a pull. One that came by way of another replica may be older than what is known."""
        scope = Scope(pull.service, pull.environment)
        with self._lock:
            self.reports_of_starts += bool(pull.starts)
            self._open_calls += ((scope, call, now) for call in pull.open_calls)
            known = self._agents.get(pull.agent)
            if now >= (known.seen_at if known else self._left.get(pull.agent, now)):
                self._note_agent(scope, pull, now)

    def take_open_calls(self, now: float) -> list[tuple[Scope, OpenCall, float]]:
        """The calls that have lately been reported as under way, each with the time of its report, and only once."""
        with self._lock:
            reports = [report for report in self._open_calls if report[2] > now - GONE_AFTER]
            self._open_calls.clear()
        return reports

    def agents(self, now: float) -> list[Agent]:
        """The agents that have pulled lately, by service."""
        with self._lock:
            self._forget_gone(now)
            return sorted(self._agents.values(), key=lambda agent: (agent.service, agent.environment, agent.id))

    def wrong_clocks(self, now: float) -> list[str]:
        """A warning for each service that has an agent whose clock is far ahead, or far behind."""
        worst = {
            (Scope(agent.service, agent.environment), "ahead of" if agent.clock_ahead > 0 else "behind"): agent
            for agent in sorted(self.agents(now), key=lambda agent: abs(agent.clock_ahead))
            if abs(agent.clock_ahead) > _SKEW
        }
        return [
            f"The clock of an agent of {scope} is {format_duration(min(abs(agent.clock_ahead), 1e10))} {way} "
            "the supervisor's. Its runs are charted at the wrong time, and through SigNoz they may not be seen."
            for (scope, way), agent in worst.items()
        ]

    def missing_cures(self, needed_by: Callable[[Scope], set[str]], now: float) -> list[str]:
        """A warning for each version of a service whose guards cannot apply a cure that the service needs."""
        every_cure = set(cures_applied_by("guard"))
        groups = Counter(
            (Scope(agent.service, agent.environment), agent.version, agent.cures)
            for agent in self.agents(now)
            if not every_cure.issubset(agent.cures)
        )
        warnings = []
        for (scope, version, cures), count in groups.items():
            if missing := needed_by(scope).difference(cures):
                at_version = f" at version {version}" if version else ""
                warnings.append(
                    f"{counted(count, 'agent')} of {scope}{at_version} cannot apply {' or '.join(sorted(missing))}, "
                    "so runs there go without it. Upgrade Reknit there."
                )
        return warnings

    def missing_providers(self, needed_by: Callable[[Scope], set[str]], now: float) -> list[str]:
        """A warning for each version of a service whose guards do not declare a provider that its cures name."""
        groups = Counter(
            (Scope(agent.service, agent.environment), agent.version, agent.providers) for agent in self.agents(now)
        )
        warnings = []
        for (scope, version, providers), count in groups.items():
            if missing := needed_by(scope).difference(providers):
                at_version = f" at version {version}" if version else ""
                warnings.append(
                    f"{counted(count, 'agent')} of {scope}{at_version} cannot be switched to "
                    f"{' or '.join(sorted(missing))}, so runs there go without that cure. Add it to `providers` there."
                )
        return warnings

    def presence(self, scope: Scope) -> Presence:
        """What a service's guards have said of it."""
        return self._presence.get(scope) or Presence()

    def _note_agent(self, scope: Scope, pull: Pull, now: float) -> None:
        first_heard = self._first_heard.get(pull.agent, now)
        before = self._remove(pull.agent)
        self._forget_gone(now)
        presence = _after_pull(self._presence.pop(scope, Presence()), pull, before, now)
        if pull.leaving:
            presence = replace(presence, left_cleanly=self._leaves_only_children(scope, first_heard))
        self._presence[scope] = presence
        if len(self._presence) > _MAX_AGENTS:
            self._presence.popitem(last=False)
        if pull.leaving:
            self._left[pull.agent] = now
            if len(self._left) > _MAX_AGENTS:
                self._left.popitem(last=False)
            return
        self._first_heard[pull.agent] = first_heard
        self._agents[pull.agent] = Agent(
            id=pull.agent,
            service=pull.service,
            environment=pull.environment,
            version=pull.version,
            seen_at=now,
            applied=pull.applied,
            cures=pull.cures,
            providers=pull.providers,
            runs_started=pull.runs_started,
            runs_open=pull.runs_open,
            clock_ahead=0.0 if pull.sent_at is None else round(pull.sent_at - now, 1),
            warnings=pull.warnings,
        )

    def _forget_gone(self, now: float) -> None:
        while self._agents:
            oldest = next(iter(self._agents.values()))
            if oldest.seen_at > now - GONE_AFTER and len(self._agents) <= _MAX_AGENTS:
                return
            self._remove(oldest.id)

    def _leaves_only_children(self, scope: Scope, first_heard: float) -> bool:
        """Whether a service's other agents all came later, or have had no work.

        A job's children are often killed, and report no exit. Any that lives on will pull again, and so undo this.
        """
        others = (agent for agent in self._agents.values() if (agent.service, agent.environment) == scope)
        return all(self._first_heard[agent.id] >= first_heard or not agent.runs_started for agent in others)

    def _remove(self, agent_id: str) -> Agent | None:
        self._first_heard.pop(agent_id, None)
        agent = self._agents.pop(agent_id, None)
        if agent and agent.runs_open:
            scope = Scope(agent.service, agent.environment)
            if presence := self._presence.get(scope):
                self._presence[scope] = replace(presence, runs_open=max(0, presence.runs_open - _open_runs(agent)))
        return agent


def _open_runs(agent: Agent | Pull) -> int:
    """A forked child may take its parent's open runs for its own."""
    return max(0, min(agent.runs_open, agent.runs_started))


def _after_pull(presence: Presence, pull: Pull, before: Agent | None, now: float) -> Presence:
    left = presence.left_cleanly and (now < presence.heard_at or not pull.runs_started)
    behind = 0.0 if pull.sent_at is None else now - pull.sent_at
    presence = replace(
        presence,
        heard_at=max(now, presence.heard_at),
        left_cleanly=left,
        keeps_sides=presence.keeps_sides or pull.keeps_sides,
        clock_behind=max(presence.clock_behind, behind),
    )
    if before and (started := pull.runs_started - before.runs_started) > 0:
        presence = replace(presence, started_after=before.seen_at, runs_started=presence.runs_started + started)
    if before and pull.runs_started - _open_runs(pull) > before.runs_started - _open_runs(before):
        presence = replace(presence, ended_after=before.seen_at, ended_by=now)
    if not presence.cures.issuperset(pull.cures):
        known = set(cures_applied_by("guard"))
        presence = replace(presence, cures=presence.cures | known.intersection(pull.cures))
    if not presence.providers.issuperset(pull.providers) and len(presence.providers) < _MAX_PROVIDERS:
        presence = replace(presence, providers=presence.providers.union(pull.providers[:_MAX_PROVIDERS]))
    if _open_runs(pull) and not pull.leaving:
        presence = replace(presence, busy_at=now, runs_open=presence.runs_open + _open_runs(pull))
    return presence
