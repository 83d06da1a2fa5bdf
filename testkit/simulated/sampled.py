"""A source whose sample a script changes at will, to try the error rates of alarms and verdicts against it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from random import Random

from reknit.evidence.protocol import Batch
from reknit.evidence.samples import WHOLE, Sample, Stream
from reknit.measures.definitions import Measure
from reknit.protocol.records import Log, Scope, Span
from reknit.protocol.sampling import depth
from testkit.signoz.volume import BusyWorld
from testkit.simulated.memory import MemorySource
from testkit.simulated.world import SERVICE


class SampledSource(MemorySource):
    """It gives the spans that arrive while their runs are in the sample, and loses the rest."""

    def __init__(self) -> None:
        super().__init__(keep=False)
        self.sample = WHOLE

    def set_level(self, level: int, now: float) -> None:
        """Change the sample."""
        self.sample = Sample(self.sample.service.at(level, now))

    def add(self, record: Span | Log, now: float) -> None:
        """Take in a record of the sample."""
        if isinstance(record, Log) or depth(record.run_id) >= self.sample.level():
            super().add(record, now)

    def follow(self, since: float, measures: Sequence[Measure]) -> "SampledSource":
        """Itself."""
        self._feed = super().follow(since, measures)
        return self

    def read(self) -> Batch:
        """What has arrived, with the sample."""
        return replace(self._feed.read(), samples={Scope(SERVICE): self.sample})

    def attend(self, streams: Collection[Stream]) -> None:
        """Only the script decides."""

    def close(self) -> None:
        """It holds nothing."""


class ResampledWorld(BusyWorld):
    """A world whose sample jumps among all runs, a half and a quarter, about every `every` runs."""

    every = 60

    def __init__(self, behaviour, config=None, *, seed, **more) -> None:
        super().__init__(behaviour, config, SampledSource(), seed=seed, **more)
        self._script = Random(f"levels {seed}")
        self._ticked_at = self.now

    def tick(self) -> None:
        """One turn, after which the sample may change."""
        super().tick()
        if self._script.random() < (self.now - self._ticked_at) * self.rate / self.every:
            self.source.set_level(self._script.randrange(3), self.now)
        self._ticked_at = self.now
