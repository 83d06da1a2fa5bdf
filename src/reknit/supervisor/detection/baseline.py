"""What healthy looks like for one service, learned from its own history."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Final

from reknit.measures.definitions import Measure
from reknit.measures.modes import BUILT_IN
from reknit.protocol import names
from reknit.protocol.run_names import without_ids
from reknit.supervisor.detection.healthy_values import BLOCK, HealthyValues
from reknit.supervisor.detection.name_limits import make_room
from reknit.supervisor.detection.runs import Key

MAX_SERIES: Final = 1000  # and as many rates
SIZE: Final = "size "  # begins the name of each series of sizes
_LOSS: Final = "loss "
_HUGE: Final = 1e15  # nothing real is this large, and what is not finite cannot be stored
_MAX_SCORES: Final = 20
_SCORING_MEMORY: Final = 100_000  # runs
_RATE_MEMORY: Final = 10_000  # runs
_BORROWED: Final = 50  # runs that another model's record is worth to a new one
_BORROWING: Final = {one.id for one in BUILT_IN if one.is_relative and one.target_kind == "model"}
_UNUSED: Final = 86400.0
_HEALTHY_RUNS: Final = 20  # before a prompt's version is one to go back to


@dataclass(slots=True)
class HealthyRate:
    """How often the runs of one name are bad in one stream."""

    runs: float = 0.0
    bad: float = 0.0
    units: float = 0.0  # a session's runs may fail together, so only these are independent
    used_at: float = 0.0

    @property
    def seen(self) -> float:
        """How many runs it rests on."""
        return self.runs

    @property
    def share(self) -> float:
        """The mean share of bad events; 0 with no runs."""
        return min(1.0, self.bad / self.runs) if self.runs else 0.0

    def add(self, share: float, *, is_new_unit: bool) -> None:
        """Count a run."""
        if self.runs >= _RATE_MEMORY:
            self.runs /= 2
            self.bad /= 2
            self.units /= 2
        self.runs += 1
        self.bad += share
        self.units += is_new_unit

    def remove(self, share: float, *, is_new_unit: bool) -> None:
        """Take a run out of the count."""
        self.runs = max(0.0, self.runs - 1)
        self.bad = max(0.0, self.bad - share)
        self.units = max(0.0, self.units - is_new_unit)

    def become(self, other: "HealthyRate") -> None:
        """Take another's counts."""
        self.runs = other.runs
        self.bad = other.bad
        self.units = other.units

    def in_units(self, apart: float = 0.0) -> "HealthyRate":
        """The same share, resting on its units alone. `apart` is the part of its runs that count each as one."""
        units = min(self.units + apart * self.runs, self.runs)
        return HealthyRate(units, units * self.share, units)


@dataclass(slots=True)
class Scoring:
    """How often the runs of one name get each score. It is no sign of health, so it is never frozen."""

    runs: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)
    used_at: float = 0.0

    @property
    def seen(self) -> float:
        """How many runs it rests on."""
        return self.runs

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
    """A service's healthy sizes, rates, durations, losses and prompt versions. It learns nothing while frozen."""

    series: dict[str, HealthyValues] = field(default_factory=dict)
    scoring: dict[str, Scoring] = field(default_factory=dict)  # by run name; "" has the scores of forgotten runs
    rates: dict[str, HealthyRate] = field(default_factory=dict)
    frozen: bool = False
    crowded_at: float = 0.0  # when a name last gave way to another,
    refused_at: float = 0.0  # and when none could

    def count_scoring(self, run_name: str, score: str | None, now: float) -> None:
        """Count a run of this name, or with `score` a score that such a run got."""
        run_name = without_ids(run_name)
        if run_name not in self.scoring:
            if not self._has_room(self.scoring, now):
                return
            self.scoring[run_name] = Scoring()
        self.scoring[run_name].used_at = now
        self.scoring[run_name].count(score)

    def usual_score(self, run_names: Collection[str]) -> tuple[str, float] | None:
        """The score that runs of these names get most, and the share of them that get it."""
        known = [self.scoring[name] for name in {*map(without_ids, run_names), ""} if name in self.scoring]
        counts = sum((Counter(one.scores) for one in known), Counter[str]())
        if not counts:
            return None
        name, count = counts.most_common(1)[0]
        return name, min(1.0, count / max(1.0, sum(one.runs for one in known)))

    def forget_unused(self, now: float) -> None:
        """Drop what has been idle for a day, when names change with every release."""
        if len(self.series) > MAX_SERIES / 2:
            self.series = {name: series for name, series in self.series.items() if series.used_at > now - _UNUSED}
        if len(self.rates) > MAX_SERIES / 2:
            self.rates = {name: rate for name, rate in self.rates.items() if rate.used_at > now - _UNUSED}

    def add(self, name: str, value: float, now: float) -> None:
        """Add a value to a series."""
        if series := self._series_for(name, value, now):
            series.add(value, now)

    def add_size(self, name: str, value: float, now: float, measure: Measure) -> None:
        """Add a value to a series of a measure's sizes."""
        if measure.size and (series := self._series_for(name, value, now)):
            series.add_size(value, now, measure.size, measure.limit)

    def sizes(self, name: str) -> HealthyValues | None:
        """A series of sizes, if there is one.

        Format 1 kept one for all of a target's runs. A run name that it had learned from starts with a copy of that.
        """
        if series := self.series.get(name):
            return series
        of_target, _, run_name = name.partition("\n")
        shared = self.series.get(of_target)
        if shared is None or not shared.count or (run_name and self.get(duration_series(run_name)).count < BLOCK):
            return None
        return replace(shared, waiting=bytearray())

    def rate(self, key: Key, run_name: str) -> HealthyRate:
        """A stream's healthy share among the runs of one name.

        Under a relative measure, a model that is new to such runs is expected to match the one that they used most.
        """
        if rate := self.rates.get(_rate_name(key, run_name)):
            return rate
        if key.measure not in _BORROWING:
            return HealthyRate()
        ending = f"\n{without_ids(run_name)}"
        others = (rate for name, rate in self.rates.items() if name.endswith(ending) and name.startswith(key.measure))
        usual = max(others, key=lambda rate: rate.runs, default=HealthyRate()).in_units()
        runs = _BORROWED if usual.runs >= BLOCK else 0
        return HealthyRate(runs, runs * usual.share, runs)

    def rate_in_use(self, key: Key, run_name: str, now: float) -> HealthyRate:
        """The same, to count a run in. It is kept if there is room."""
        name = _rate_name(key, run_name)
        rate = self.rates.get(name)
        if rate is None:
            rate = self.rate(key, run_name)
            if self._has_room(self.rates, now):
                self.rates[name] = rate
        rate.used_at = now
        return rate

    def forget_stream(self, key: Key) -> None:
        """Drop a stream's sizes and rates, so that they are learned afresh."""
        stream = f"{key.measure} {key.target}"
        self.series = {name: one for name, one in self.series.items() if name.partition("\n")[0] != SIZE + stream}
        self.rates = {name: rate for name, rate in self.rates.items() if name.partition("\n")[0] != stream}

    def forget_losses(self, run_name: str) -> None:
        """Drop how well the runs of one name fare when healthy, in every outcome."""
        ending = f"\n{without_ids(run_name)}"
        self.series = {
            name: one for name, one in self.series.items() if not (name.startswith(_LOSS) and name.endswith(ending))
        }

    def freeze(self, onset: float) -> None:
        """Stop learning. What came before the fault is kept, and the rest forgotten."""
        for name, series in self.series.items():
            series.stop_at(onset, is_size=name.startswith(SIZE))
        self.frozen = True

    def threshold(self, name: str, measure: Measure) -> float | None:
        """The learned size above which an event is bad; None until there are enough values."""
        series = self.sizes(name)
        return series.threshold(measure.size) if series and measure.size else None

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

    def _series_for(self, name: str, value: float, now: float) -> HealthyValues | None:
        """The series that is to take a value, or None if it is not to be learned."""
        if self.frozen or not abs(value) < _HUGE:
            return None
        series = self.series.get(name)
        if series is None and self._has_room(self.series, now):
            series = (self.sizes(name) if name.startswith(SIZE) else None) or HealthyValues()
            self.series[name] = series
        return series

    def _has_room(self, table: dict[str, Any], now: float) -> bool:
        if len(table) < MAX_SERIES:
            return True
        if 0 <= now - self.refused_at < 1:  # the search is too slow to make for every span
            return False
        self.crowded_at = now
        if not make_room(table, now):
            self.refused_at = now
        return len(table) < MAX_SERIES


SCORE_DELAYS: Final = "score delay"


def size_series(measure: Measure, target: str, run_name: str) -> str:
    """The name of the series of a measure's sizes for one target, in the runs of one name."""
    if measure.target_key == names.RUN_NAME:
        return f"{SIZE}{measure.id} {without_ids(target)}"
    return f"{SIZE}{measure.id} {target}\n{without_ids(run_name)}"


def _rate_name(key: Key, run_name: str) -> str:
    return f"{key.measure} {key.target}\n{without_ids(run_name)}"


def duration_series(run_name: str) -> str:
    """The name of the series of such runs' durations."""
    return f"duration {without_ids(run_name)}"


def loss_series(outcome: str, run_name: str) -> str:
    """The name of the series of such runs' losses in one outcome."""
    return f"{_LOSS}{outcome}\n{without_ids(run_name)}"


def version_series(prompt: str, version: str) -> str:
    """The name of the series that counts the runs with one version of a prompt."""
    return f"prompt {prompt}\n{version}"
