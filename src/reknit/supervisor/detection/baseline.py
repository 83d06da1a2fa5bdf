"""What healthy looks like for one service, learned from its own history."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean
from typing import Final

from reknit.measures.definitions import Measure

BLOCK: Final = 100  # values that are admitted together; also the fewest that set a threshold
_EAGER_BLOCKS: Final = 10  # after these, one block every half hour, so that a slow fault is not learned as normal
_BLOCK_PAUSE: Final = 1800.0
_MAX_BLOCKS: Final = 58
_HUGE: Final = 1e15  # nothing real is this large, and what is not finite cannot be stored
_MAX_SERIES: Final = 1000
_MAX_SCORES: Final = 20
_SCORING_MEMORY: Final = 100_000  # runs
_UNUSED: Final = 86400.0
_HEALTHY_RUNS: Final = 20  # before a prompt's version is one to go back to


@dataclass(slots=True)
class HealthyValues:
    """One series of values from healthy times, with its summary.

    Values count as healthy only after as many again have followed them without an incident.
    """

    blocks: list[list[float]] = field(default_factory=list)
    pending: list[tuple[float, float]] = field(default_factory=list)  # time and value
    admitted_at: float = 0.0
    healthy_at: float = 0.0  # when the last value that passed was seen
    count: int = 0
    mean: float = 0.0
    p99: float = 0.0
    most: float = 0.0

    @property
    def used_at(self) -> float:
        """When the latest value was seen."""
        return self.pending[-1][0] if self.pending else self.healthy_at

    def admit(self, block: list[tuple[float, float]]) -> None:
        """Learn a block of times and values, unless another was learned too recently."""
        self.healthy_at = block[-1][0]
        if len(self.blocks) >= _EAGER_BLOCKS and self.healthy_at - self.admitted_at < _BLOCK_PAUSE:
            return
        self.admitted_at = self.healthy_at
        self.blocks = [*self.blocks[1 - _MAX_BLOCKS :], [value for _, value in block]]
        values = sorted(value for kept in self.blocks for value in kept)
        self.count = len(values)
        self.mean = fmean(values)
        self.p99 = values[int(0.99 * len(values))]
        self.most = values[-1]


@dataclass(slots=True)
class Scoring:
    """How often the runs of one name get each score. It is no sign of health, so it is never frozen."""

    runs: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)

    def count(self, score: str | None) -> None:
        """Count a run, or with a name a score."""
        if score is None:
            self.runs += 1
        elif score in self.scores or len(self.scores) < _MAX_SCORES:
            self.scores[score] = self.scores.get(score, 0.0) + 1
        if self.runs > _SCORING_MEMORY:
            self.runs /= 2
            self.scores = {name: count / 2 for name, count in self.scores.items() if count >= 1}


@dataclass(slots=True)
class Baseline:
    """A service's healthy sizes, durations, losses and prompt versions. It learns nothing while it is frozen."""

    series: dict[str, HealthyValues] = field(default_factory=dict)
    scoring: dict[str, Scoring] = field(default_factory=dict)  # by run name; "" has the scores of forgotten runs
    frozen: bool = False

    def count_scoring(self, run_name: str, score: str | None) -> None:
        """Count a run of this name, or with `score` a score that such a run got."""
        if run_name not in self.scoring:
            if len(self.scoring) >= _MAX_SERIES:
                return
            self.scoring[run_name] = Scoring()
        self.scoring[run_name].count(score)

    def usual_score(self, run_names: Collection[str]) -> tuple[str, float] | None:
        """The score that runs of these names get most, and the share of them that get it."""
        known = [self.scoring[name] for name in {*run_names, ""} if name in self.scoring]
        counts = sum((Counter(one.scores) for one in known), Counter[str]())
        if not counts:
            return None
        name, count = counts.most_common(1)[0]
        return name, min(1.0, count / max(1.0, sum(one.runs for one in known)))

    def forget_unused(self, now: float) -> None:
        """Make room, when names change with every release, or with every call."""
        if len(self.series) >= _MAX_SERIES:
            self.series = {name: series for name, series in self.series.items() if series.count or series.pending[1:]}
        if len(self.series) > _MAX_SERIES / 2:
            self.series = {name: series for name, series in self.series.items() if series.used_at > now - _UNUSED}

    def add(self, name: str, value: float, now: float, measure: Measure | None = None) -> None:
        """Add a value to a series.

        With a measure, a block that is nearly over its limit is thrown away rather than learned.
        """
        if self.frozen or not abs(value) < _HUGE:
            return
        series = self.series.get(name)
        if series is None:
            if len(self.series) >= _MAX_SERIES:
                return
            series = HealthyValues()
            self.series[name] = series
        series.pending.append((now, float(value)))
        if len(series.pending) < (2 * BLOCK if series.blocks else BLOCK):
            return
        block = series.pending[:BLOCK]
        series.pending = series.pending[BLOCK:]
        over = self.threshold(name, measure) if measure else None
        if measure is None or over is None or sum(value > over for _, value in block) < 0.8 * measure.limit * BLOCK:
            series.admit(block)

    def freeze(self, onset: float) -> None:
        """Stop learning. What came before the fault is kept, and the rest forgotten."""
        for name, series in self.series.items():
            block = [sample for sample in series.pending if sample[0] < onset]
            series.pending = []
            # A threshold must stay the one that the fault was measured against.
            if block and not name.startswith("size "):
                series.admit(block)
        self.frozen = True

    def threshold(self, name: str, measure: Measure) -> float | None:
        """The learned size above which an event is bad; None until there are enough values."""
        series = self.series.get(name)
        if series is None or series.count < BLOCK or measure.size is None:
            return None
        return max(1.5 * series.p99, series.p99 + measure.size.slack)

    def mean(self, name: str) -> float | None:
        """A series' healthy mean; None with fewer than ten values."""
        series = self.series.get(name)
        return series.mean if series and series.count >= 10 else None

    def get(self, name: str) -> HealthyValues:
        """A series, which is empty if nothing has been learned."""
        return self.series.get(name) or HealthyValues()

    def is_healthy_version(self, prompt: str, version: str) -> bool:
        """Whether enough healthy runs have used this version of a prompt."""
        return self.get(version_series(prompt, version)).count >= _HEALTHY_RUNS

    def last_healthy_version(self, prompt: str, other_than: str) -> str | None:
        """The other version of a prompt that was most recently healthy."""
        prefix = version_series(prompt, "")
        healthy = {
            name.removeprefix(prefix): series.healthy_at
            for name, series in self.series.items()
            if name.startswith(prefix) and series.count >= _HEALTHY_RUNS
        }
        healthy.pop(other_than, None)
        return max(healthy, key=healthy.__getitem__, default=None)


SCORE_DELAYS: Final = "score delay"


def size_series(measure: Measure, target: str) -> str:
    """The name of the series of a measure's sizes for one target."""
    return f"size {measure.id} {target}"


def duration_series(run_name: str) -> str:
    """The name of the series of such runs' durations."""
    return f"duration {run_name}"


def loss_series(outcome: str, run_name: str) -> str:
    """The name of the series of such runs' losses in one outcome."""
    return f"loss {outcome}\n{run_name}"


def version_series(prompt: str, version: str) -> str:
    """The name of the series that counts the runs with one version of a prompt."""
    return f"prompt {prompt}\n{version}"
