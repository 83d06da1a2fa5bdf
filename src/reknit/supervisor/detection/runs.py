"""A run as the supervisor sees it: how its events fared under each measure, and how it ended."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final, NamedTuple

from reknit.evidence.attributes import label
from reknit.measures.stats import Mean, wilson
from reknit.protocol import names, signs
from reknit.protocol.records import Span
from reknit.store.incidents import Side
from reknit.supervisor.detection.answers import Answers
from reknit.supervisor.detection.backup_calls import BackupCall
from reknit.supervisor.detection.profile import RunProfile

SUCCESS: Final = ""  # the outcome that is the run's own success; every other is a score, by its name
_CONTENT: Final = 256  # characters; more than any name, or any value by which runs are contrasted
_MAX_TARGETS: Final = 30  # of one run, whose last calls are kept
_MAX_BACKUP_CALLS: Final = 20  # of one run, that are kept
_RELEASE: Final = re.compile(r"(-\d{4}-\d\d-\d\d|-\d{8})$")  # the date by which a reply names a model's release


def without_content(span: Span) -> Span:
    """A span with its long values cut short.

    Thousands of runs' own spans are kept, and each may hold a whole conversation.
    """
    cut = {}
    for key, value in span.attributes.items():
        if isinstance(value, (str, list, dict)):
            text = str(value)
            if len(text) > _CONTENT and not key.startswith("reknit."):
                cut[key] = text[:_CONTENT]
    if not (cut or span.events or span.message):
        return span
    return replace(span, attributes={**span.attributes, **cut}, events=(), message=span.message[:_CONTENT])


class Key(NamedTuple):
    """One stream of events."""

    measure: str  # its id
    target: str

    @property
    def called(self) -> str:
        """Its target, as a run's last calls name it."""
        return f"{self.measure.partition('/')[2]} {self.target}"


@dataclass(slots=True)
class EventCount:
    """One run's events in one stream."""

    events: int = 0
    bad: int = 0
    unserved: int = 0  # bad, or stopped by the guard
    wasted: int = 0  # bad, and not stopped
    events_shown: int = 0  # to detection
    bad_shown: int = 0
    watched_at: float = 0.0  # when the detector last took it in
    usual: float = 0.0  # under a relative measure, the healthy share of such runs

    def add(self, bad: bool, stopped: bool) -> None:
        """Count an event."""
        self.events += 1
        if bad or stopped:
            self.bad += bad
            self.unserved += 1
            self.wasted += not stopped


class LastCall(NamedTuple):
    """How a run's latest call to one model or tool ended, and how many of all its calls there found nothing."""

    kind: str
    ended: float
    sign: str  # FAILED, CANCELLED, or the sign of its answer or result
    refused: bool  # by an open circuit
    results: int  # of a tool, empty or not
    empty_results: int

    def merged_with(self, other: "LastCall") -> "LastCall":
        """The later of the two, with the results of both."""
        kind, ended, sign, refused, _, _ = other if other.ended >= self.ended else self
        results = self.results + other.results
        return LastCall(kind, ended, sign, refused, results, self.empty_results + other.empty_results)


@dataclass(slots=True, weakref_slot=True, eq=False)
class ObservedRun:
    """What has arrived of one run."""

    id: str
    began: float = float("inf")  # by the supervisor's clock; infinite until a span arrives
    arrived: float = 0.0  # when its latest span reached the evidence source
    session: str | None = None
    name: str = ""
    version: str | None = None  # of its service
    trace_id: str = ""
    span_id: str = ""  # of its first bad event, or else of any
    calls: int = 0
    used_tool: bool = False  # it called one, or a model asked for one that is not traced
    answers: Answers = field(default_factory=Answers)
    models: tuple[str, ...] = ()  # that it called
    models_at_error: tuple[str, ...] | None = None  # those up to its first failed span
    tallies: dict[Key, EventCount] = field(default_factory=dict)
    last_calls: dict[str, LastCall] = field(default_factory=dict)  # by target, such as "tool search"
    profile: RunProfile = field(default_factory=RunProfile)
    switch_ignored: bool | None = None  # a switched call was answered by the first model; None if no reply shows
    backup_calls: tuple[BackupCall, ...] = ()
    shown: bool = False  # detection has seen some of its events
    scores: dict[str, float] = field(default_factory=dict)
    judge_score: str | None = None  # the name of the one that `reknit.judge` gave
    is_judged_for_rollout: bool = False  # the code's own share would not have picked it
    closing: Span | None = None
    finished_at: float | None = None
    turn: int = 0  # how many of its session's runs were among the recent ones when it ended
    heavy: bool = False  # so many that its session is much of the traffic
    unjudged: list[tuple[str, Span]] | None = None  # calls, each with a measure of size, that wait for the run's name
    counted_open: tuple[str, ...] = ()  # the spans of calls that were found slow before they ended
    due: float | None = None  # when it is next looked at, if it is still open

    @property
    def unit(self) -> str:
        """What it counts as part of: its session, or else itself."""
        return self.session or self.id

    @property
    def attributes(self) -> Mapping[str, Any]:
        """Those of its own span, once that has arrived."""
        return self.closing.attributes if self.closing else {}

    @property
    def failed(self) -> bool | None:
        """Whether it ended in an error; None until it ends, or if it is not to blame."""
        if self.closing is None or names.BLAMELESS in self.closing.attributes:
            return None
        return self.closing.error

    @property
    def cost(self) -> float | None:
        """Its cost in US dollars, if it gave a plausible one. A model call outside any run is a run of its own."""
        attributes = self.attributes
        cost = attributes.get(names.COST if attributes.get(names.KIND) == names.MODEL_CALL else names.RUN_COST)
        return cost if isinstance(cost, int | float) and 0 <= cost < 1e9 else None

    @property
    def own_scores(self) -> list[str]:
        """The names of the scores that it would have had with no rollout, and so that later runs may be expected to."""
        return [name for name in self.scores if not (self.is_judged_for_rollout and name == self.judge_score)]

    @property
    def steps(self) -> int:
        """Its calls, to models and tools."""
        totals = (self.attributes.get(key) for key in (names.RUN_MODEL_CALLS, names.RUN_TOOL_CALLS))
        return max(self.calls, sum(total for total in totals if isinstance(total, int) and 0 <= total < 1e9))

    def note_call(self, span: Span, kind: str) -> None:
        """Count a call's result, and keep how it ended if it is the latest to its model or tool."""
        self.profile.add(span, kind, after_error=self.models_at_error is not None)
        attributes = span.attributes
        is_model = kind == names.MODEL_CALL
        ended = span.start + span.duration
        self.used_tool |= not is_model or attributes.get(signs.FINISH) == signs.TOOL_CALLS
        if is_model:
            self.answers.add_model_call(span)
        else:
            self.answers.add_tool_call(span)
        name = attributes.get(names.MODEL if is_model else names.TOOL)
        if name is None or attributes.get(names.BLAMELESS) in ("guard", "interrupt"):
            return
        if is_model and names.FAILOVER in attributes:
            if names.BLAMELESS not in attributes and len(self.backup_calls) < _MAX_BACKUP_CALLS:
                self.backup_calls += (BackupCall.of(span),)
        elif is_model and (ignored := _switch_ignored(attributes)) is not None:
            self.switch_ignored = ignored or bool(self.switch_ignored)
        target = f"{kind} {label(name)}"
        known = self.last_calls.get(target)
        if known is None and len(self.last_calls) >= _MAX_TARGETS:
            return
        sign = _sign_of(span, is_model)
        refused = attributes.get(names.SHORT_CIRCUIT) == names.REFUSED
        is_result = not is_model and sign in (signs.OK, signs.EMPTY)
        call = LastCall(kind, ended, sign, refused, is_result, is_result and sign == signs.EMPTY)
        self.last_calls[target] = known.merged_with(call) if known else call

    def share(self, key: Key) -> float | None:
        """The share of its events in a stream that were bad. With no events it is None, which is no evidence."""
        tally = self.tallies.get(key)
        return tally.bad / tally.events if tally else None

    def suffered(self, key: Key) -> bool:
        """Whether an event of the stream was bad, or was stopped by the guard."""
        tally = self.tallies.get(key)
        return tally is not None and tally.unserved > 0

    def was_lost_to(self, key: Key) -> bool:
        """Whether it suffered in a stream, and its last call to that stream's target brought nothing good."""
        call = self.last_calls.get(key.called)
        return call is not None and call.sign != signs.OK and self.suffered(key)

    def lists(self, attribute: str, lease_id: str) -> bool:
        """Whether one of its attributes that list leases has this one."""
        return lease_id in str(self.attributes.get(attribute, "")).split(",")


def _sign_of(call: Span, is_model: bool) -> str:
    sign = call.attributes.get(signs.ANSWER if is_model else signs.RESULT)
    if call.error:
        return signs.ERROR if sign == signs.ERROR else signs.FAILED
    if call.attributes.get(names.BLAMELESS) == signs.CANCELLED and call.attributes.get(signs.ENDING) != signs.ABANDONED:
        return signs.CANCELLED
    return sign if isinstance(sign, str) else signs.OK


def _switch_ignored(attributes: Mapping[str, Any]) -> bool | None:
    """Whether a switched call was answered by the first model. Where no sign says, the reply's own words do."""
    if (sign := attributes.get(signs.SWITCH)) is not None:
        return bool(sign == signs.IGNORED)
    asked = attributes.get(names.MODEL)
    sent = attributes.get(names.REQUEST_MODEL, asked)
    if sent == asked:
        return None
    answered = str(attributes.get(names.RESPONSE_MODEL))
    for model in (answered, _RELEASE.sub("", answered)):
        if model in (asked, sent):
            return bool(model == asked)
    return None


@dataclass(slots=True)
class Figures:
    """What is reported of a group of units."""

    share: Mean = field(default_factory=Mean)
    failures: Mean = field(default_factory=Mean)
    cost: Mean = field(default_factory=Mean)
    score: Mean = field(default_factory=Mean)
    seconds: Mean = field(default_factory=Mean)
    steps: Mean = field(default_factory=Mean)
    served: Mean = field(default_factory=Mean)
    by_session: bool = False  # any of its units is a session

    def add_ending(self, run: ObservedRun) -> None:
        """Count a run's failure, cost, time and steps."""
        if run.closing:
            self.seconds.add(run.closing.duration)
            self.steps.add(run.steps)
        if run.failed is not None:
            self.failures.add(run.failed)
        if run.cost is not None:
            self.cost.add(run.cost)

    def add_scores(self, run: ObservedRun) -> None:
        """Count a run's scores."""
        for value in run.scores.values():
            self.score.add(value)

    def side(self) -> Side:
        """The figures as they are stored and shown."""
        low, high = wilson(self.share.total, self.share.count) if self.share.count else (None, None)
        return Side(
            units=self.share.count,
            bad=self.share.total,
            share=self.share.value,
            low=low,
            high=high,
            failure_rate=self.failures.value,
            cost_usd=self.cost.value,
            score=self.score.value,
            seconds=self.seconds.value,
            steps=self.steps.value,
            served=self.served.value,
            by_session=self.by_session,
        )


def side_of(runs: Iterable[ObservedRun], key: Key) -> Side:
    """The figures of some runs, with each session counted once. A heavy one counts run by run, if that shows more."""
    figures = Figures()
    by_session = dict[str, Mean]()
    heavy_apart = dict[str, Mean]()
    for run in runs:
        if (share := run.share(key)) is not None:
            by_session.setdefault(run.unit, Mean()).add(share)
            heavy_apart.setdefault(run.id if run.heavy else run.unit, Mean()).add(share)
            figures.add_ending(run)
            figures.add_scores(run)
            figures.by_session = figures.by_session or bool(run.session)
    figures.share = max(_over_units(heavy_apart), _over_units(by_session), key=lambda mean: mean.value or 0.0)
    figures.by_session = figures.by_session and len(by_session) > 2  # as `_over_units` counts them
    return figures.side()


def _over_units(units: Mapping[str, Mean]) -> Mean:
    if len(units) <= 2:  # a session or two carry all the traffic, so their runs are all that there is to count
        return Mean(sum(unit.count for unit in units.values()), sum(unit.total for unit in units.values()))
    return Mean(len(units), sum(unit.total / unit.count for unit in units.values()))


def fixed_sessions(runs: Iterable[ObservedRun]) -> bool:
    """Whether hardly any new session is arriving, as with one long conversation or a fixed pool of workers."""
    units = [run.unit for run in runs]
    earlier = set(units[: len(units) // 2])
    later = set(units[len(units) // 2 :])
    return len(later - earlier) <= len(later) // 10 and len(units) >= max(20, 3 * len(earlier | later))
