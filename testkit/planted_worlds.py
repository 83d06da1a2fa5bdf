"""Simulated services in which a fault has a planted cause, or none, among decoy changes and attributes.

Their spans go through the supervisor's own aggregator, timeline and diagnosis.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random
from typing import Any, Literal

from reknit.config.model import Config
from reknit.measures.modes import run_failures
from reknit.protocol import names, signs
from reknit.protocol.records import Scope, Span
from reknit.store.diagnoses import Diagnosis
from reknit.supervisor import Supervisor
from reknit.supervisor.changes.watch import ChangeWatch
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.runs import Key
from reknit.supervisor.diagnosis.inquiry import Inquiry
from reknit.supervisor.diagnosis.origin import Peers
from reknit.supervisor.outbox.unit_of_work import UnitOfWork
from testkit.simulated.memory import MemorySource, MemoryStateStore

START = 1_800_000_000.0
HEALTHY = 0.05  # the share of runs that fail anyway
DECOY_ATTRIBUTES = 40
APART = 10  # runs between the onset and a decoy that reaches every run, which no method could tell from a cause

_PROMPT = names.PROMPT_PREFIX + "answer"
_KNOB = names.KNOB_PREFIX + "max_docs"
_USUAL = {
    names.VERSION: "1.7",
    signs.SYSTEM_FINGERPRINT: "ab12-system1",
    signs.TOOLS_FINGERPRINT: "ab12-tools1",
    signs.SETTINGS_FINGERPRINT: "ab12-settings1",
    names.REQUEST_MODEL: "large",
    _PROMPT: "v1",
    _KNOB: 5,
}
_CHANGES = {
    names.VERSION: "1.8",
    signs.SYSTEM_FINGERPRINT: "ab12-system2",
    signs.TOOLS_FINGERPRINT: "ab12-tools2",
    signs.SETTINGS_FINGERPRINT: "ab12-settings2",
    names.REQUEST_MODEL: "small",
    _PROMPT: "v2",
    _KNOB: 20,
}
_OF_CALLS = {*list(_USUAL)[1:5], names.RESPONSE_MODEL, names.AGENT}

Draw = Callable[[Random], Any]


@dataclass(frozen=True)
class Cause:
    """A kind of cause: the attribute that holds it, and which runs it reaches from the onset on."""

    attribute: str
    reach: float = 1.0
    exposed: Draw | None = None  # by default, the attribute's usual change
    spared: Draw | None = None
    timing: Literal["change", "turns_bad", "always", "returns"] = "change"
    along: dict[str, Any] = field(default_factory=dict)  # what changes with it


def _one_of(*values: Any) -> Draw:
    return lambda random: random.choice(values)


# The diagnosis was written, and its odds were set, against these.
TUNED = {
    "A release": Cause(names.VERSION),
    "A release, to half of the runs": Cause(names.VERSION, 0.5),
    "The system prompt": Cause(signs.SYSTEM_FINGERPRINT),
    "The system prompt, for half of the runs": Cause(signs.SYSTEM_FINGERPRINT, 0.5),
    "A named prompt": Cause(_PROMPT),
    "The model": Cause(names.REQUEST_MODEL),
    "The tools' definitions": Cause(signs.TOOLS_FINGERPRINT),
    "A knob": Cause(_KNOB),
    "A return to an earlier release": Cause(names.VERSION, 1, _one_of("1.6"), _one_of("1.7"), "returns"),
    "One region of two turns bad": Cause("region", 0.5, _one_of("south"), _one_of("north"), "turns_bad"),
    "Too many documents, in a third of the runs": Cause(
        "documents", 1 / 3, lambda random: random.randint(13, 40), lambda random: random.randint(1, 12), "always"
    ),
}
HELD_BACK = {
    "The sampling settings, by a release": Cause(signs.SETTINGS_FINGERPRINT, along={names.VERSION: "1.8"}),
    "The provider's answering model": Cause(names.RESPONSE_MODEL, 1, _one_of("large-11-20"), _one_of("large-08-06")),
    "One model of three in a router's mix": Cause(
        names.REQUEST_MODEL, 1 / 3, _one_of("small"), _one_of("large", "medium"), "always"
    ),
    "One large customer among twelve": Cause(
        "customer", 1 / 3, _one_of("acme"), _one_of(*(f"c{number}" for number in range(11))), "always"
    ),
}
NO_CAUSE = {
    "An outage begins": Cause("", timing="turns_bad"),
    "A third of the runs have always failed": Cause("", timing="always"),
}


def diagnose(cause: Cause, seed: object, sick: float, runs: int = 60) -> Diagnosis:
    """The diagnosis from so many runs, of which those that the cause reaches fail with the chance `sick`."""
    random = Random(str(seed))
    onset = random.randint(runs // 3, 2 * runs // 3)
    aggregator = RunAggregator([run_failures.MEASURE], Baseline())
    watch = ChangeWatch(Scope("support"), UnitOfWork([]))
    for now, spans in _traffic(cause, random, sick, runs, onset, seconds=2.0):
        for span in spans:
            aggregator.add_span(span, now)
        watch.add_runs(aggregator.advance(now)[1], aggregator.recent, [])
    first = 0 if cause.timing == "always" else onset
    since = tuple(aggregator.recent)[first:]
    alarm = Alarm.over(since, Key(run_failures.MEASURE.id, "answer"), run_failures.MEASURE, since[0].began)
    return Inquiry(alarm, aggregator.recent, watch.timeline, Peers).conclude().diagnosis


def supervise(cause: Cause, seed: object, sick: float) -> list[Diagnosis]:
    """Each diagnosis that the whole supervisor gives in turn, at 5 runs a second, with 60 runs after the onset."""
    clock = [START]
    source = MemorySource(keep=False)
    state_store = MemoryStateStore()
    supervisor = Supervisor(Config(), source, state_store, clock=lambda: clock[0])
    found: list[Diagnosis] = []
    for clock[0], spans in _traffic(cause, Random(str(seed)), sick, 180, 120, seconds=0.2):
        for span in spans:
            source.add(span, clock[0])
        supervisor.tick()
        found += [one.diagnosis for one in state_store.incidents() if one.diagnosis and one.diagnosis not in found]
    return found


def names_cause(diagnosis: Diagnosis, cause: Cause) -> bool:
    """Whether a diagnosis gives the planted attribute first, and with the right value or direction."""
    attribute, relation, value = (diagnosis.cause or "  ").split(" ", 2)
    exposed = cause.exposed(Random(0)) if cause.exposed else _CHANGES[cause.attribute]
    return attribute == cause.attribute and (relation == ">" or (relation, value) == ("=", str(exposed)))


def _traffic(
    cause: Cause, random: Random, sick: float, runs: int, onset: int, seconds: float
) -> Iterator[tuple[float, list[Span]]]:
    """Each run's spans, with their time. One decoy change reaches every run, and one half of them."""
    taken = {cause.attribute, *cause.along}
    if cause.attribute == names.RESPONSE_MODEL:
        taken.add(names.REQUEST_MODEL)
    whole, partial = random.sample([key for key in _CHANGES if key not in taken], 2)
    near = range(max(8, onset - 30), min(runs - 4, onset + 30))
    whole_at = random.choice([place for place in near if abs(place - onset) >= APART])
    partial_at = random.choice([onset, random.choice(near)])
    sizes = [random.choice([2, 3, 5, 12, 50]) for _ in range(DECOY_ATTRIBUTES // 2)]
    for place in range(runs):
        traits = _USUAL | {f"label{index}": f"value{random.randrange(size)}" for index, size in enumerate(sizes)}
        traits |= {f"number{index}": random.lognormvariate(0, 1) for index in range(DECOY_ATTRIBUTES // 2)}
        traits |= {"ticket": f"T-{random.getrandbits(40)}", "serial": place}
        if place >= whole_at:
            traits[whole] = _CHANGES[whole]
        if place >= partial_at and random.random() < 0.5:
            traits[partial] = _CHANGES[partial]
        struck = _plant(cause, traits, random, place, onset)
        always = not cause.attribute and cause.timing == "always"
        failed = random.random() < (1 / 3 if always else sick if struck else HEALTHY)
        if failed or place % 20 == 0:  # set by the error handling, from which a few runs recover
            traits["handed_to"] = "a person"
        now = START + seconds * (place + 1)
        yield now, _spans(f"{place + 1:016x}", now, traits, failed)


def _plant(cause: Cause, traits: dict[str, Any], random: Random, place: int, onset: int) -> bool:
    """Give a run its value of the cause's attribute, and say whether the fault strikes it."""
    has_begun = place >= onset or cause.timing == "always"
    reached = random.random() < cause.reach
    has_value = reached and (has_begun or cause.timing == "turns_bad" or (cause.timing == "returns" and place < 8))
    if cause.attribute and has_value:
        traits |= {cause.attribute: cause.exposed(random) if cause.exposed else _CHANGES[cause.attribute]} | cause.along
    elif cause.spared:
        traits[cause.attribute] = cause.spared(random)
    return reached and has_begun


def _spans(run_id: str, now: float, traits: dict[str, Any], failed: bool) -> list[Span]:
    common = {names.RUN_ID: run_id, names.RUN_NAME: "answer"}
    call = {key: value for key, value in traits.items() if key in _OF_CALLS}
    call |= {names.KIND: names.MODEL_CALL, names.MODEL: traits[names.REQUEST_MODEL], **common}
    own = {key: value for key, value in traits.items() if key not in _OF_CALLS and key != names.VERSION}
    own |= {names.KIND: names.RUN, names.RUN_MODEL_CALLS: 1, **common}
    shared = {"service": "support", "version": traits[names.VERSION], "trace_id": run_id * 2, "start": now - 0.1}
    return [
        Span(span_id="f" + run_id[1:], parent_id=run_id, name="chat", duration=0.05, attributes=call, **shared),
        Span(span_id=run_id, name="answer", duration=0.1, error=failed, attributes=own, **shared),
    ]
