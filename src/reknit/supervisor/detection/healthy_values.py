"""One series of healthy values, such as a tool's durations, kept in a few kilobytes."""

from dataclasses import dataclass, field
from statistics import fmean
from struct import Struct
from typing import Final

from reknit.measures.definitions import Size

BLOCK: Final = 100  # values that are admitted together; with fewer, a threshold has a wider margin
FEWEST: Final = 10  # values that set a threshold
_MARGIN: Final = 1.5
_WIDENING: Final = 0.6  # the power by which the margin grows for fewer values: it is 6 for the first ten
_EARLY_LAG: Final = 25  # values that must follow one of the first block before it counts
_FAULTY: Final = 0.4  # the share of those that is over the threshold when they are a fault, and no tail
_EAGER_BLOCKS: Final = 10  # after these, one block every half hour, so that a slow fault is not learned as normal
_BLOCK_PAUSE: Final = 1800.0
_MAX_BLOCKS: Final = 58
_LARGEST: Final = 10  # values that are kept of each block, for the 99th percentile

_SAMPLE: Final = Struct("<dd")  # a time and a value
_SUMMARY: Final = Struct(f"<{3 + _LARGEST}d")  # a block's count, mean, 90th percentile and largest values


@dataclass(slots=True)
class HealthyValues:
    """One series of values from healthy times, with its summary.

    Values count as healthy only after others have followed them without an incident.
    """

    summaries: bytes = b""  # of the admitted blocks
    waiting: bytearray = field(default_factory=bytearray)  # samples that are not yet admitted
    admitted_at: float = 0.0
    healthy_at: float = 0.0  # when the last value that passed was seen
    count: int = 0
    mean: float = 0.0
    p90: float = 0.0
    p99: float = 0.0
    most: float = 0.0
    early_count: int = 0  # until a block of sizes is admitted: how many of the waiting ones count,
    early_most: float = 0.0  # and the largest of those
    # Format 1 stored every value. They are packed as they are read.
    blocks: tuple[tuple[float, ...], ...] = ()
    pending: tuple[tuple[float, float], ...] = ()

    def __post_init__(self) -> None:
        for block in self.blocks:
            self._summarise(sorted(block))
        self._wait_with(list(self.pending))
        self.blocks = ()
        self.pending = ()

    @property
    def seen(self) -> int:
        """How many values it has, admitted or not."""
        return self.count + self._waiting_count

    @property
    def used_at(self) -> float:
        """When the latest value was seen."""
        return _SAMPLE.unpack_from(self.waiting, -_SAMPLE.size)[0] if self.waiting else self.healthy_at

    @property
    def _waiting_count(self) -> int:
        return len(self.waiting) // _SAMPLE.size

    def threshold(self, size: Size) -> float | None:
        """The value above which an event is bad; None until there are enough values."""
        if self.count:
            return max(_MARGIN * self.p99, self.p99 + size.slack)
        if not self.early_count:
            return None
        wider: float = (BLOCK / self.early_count) ** _WIDENING
        return wider * max(_MARGIN * self.early_most, self.early_most + size.slack)

    def cancelled_threshold(self, size: Size) -> float | None:
        """The time after which a call that is cancelled was hanging, since nine in ten would have answered."""
        if not (self.count or self.early_count):
            return None
        return (self.p90 if self.count else self.early_most) + size.slack

    def usual(self) -> tuple[float, float] | None:
        """The mean and the 90th percentile, of the admitted values or the waiting ones, whichever are larger.

        A batch's quickest runs end first, and so may be all that has been admitted of it.
        """
        values = sorted(value for _, value in self._samples())
        if not values:
            return (self.mean, self.p90) if self.count else None
        return max(self.mean, fmean(values)), max(self.p90, values[int(0.9 * len(values))])

    def add(self, value: float, now: float) -> None:
        """Add a value that sets no threshold."""
        self.waiting += _SAMPLE.pack(now, value)
        if self._waiting_count >= (2 * BLOCK if self.count else BLOCK):
            self._admit(self._take_block())

    def add_size(self, value: float, now: float, size: Size, limit: float) -> None:
        """Add a size. A block that is nearly over the measure's limit is thrown away rather than learned.

        So is the block before it, in which the fault may have begun: a few of its values would raise the threshold.
        """
        self.waiting += _SAMPLE.pack(now, value)
        if not self.count:
            self._learn_early(size)
        elif self._waiting_count >= 2 * BLOCK:
            block = self._take_block()
            threshold = self.threshold(size) or 0.0
            over = max(sum(value > threshold for _, value in samples) for samples in (block, self._samples()))
            if over < 0.8 * limit * BLOCK:
                self._admit(block)

    def stop_at(self, onset: float, *, is_size: bool) -> None:
        """Forget what has come since a fault began.

        What came before is admitted, unless it is sizes: a threshold must stay what the fault was measured against.
        """
        samples = self._samples()
        before = [sample for sample in samples if sample[0] < onset]
        self.waiting.clear()
        if is_size and not self.count:
            self._wait_with(samples[: max(self.early_count, len(before))])
        elif before and not is_size:
            self._admit(before)

    def _learn_early(self, size: Size) -> None:
        if self._waiting_count < FEWEST:
            return
        values = [value for _, value in self._samples()]
        if not self.early_count:
            self.early_count = FEWEST
            self.early_most = max(values[:FEWEST])
        threshold = self.threshold(size) or 0.0
        newer = values[self.early_count :]
        over = sum(value > threshold for value in newer)
        if len(newer) > _EARLY_LAG and over < _FAULTY * len(newer):
            self.early_most = max(self.early_most, *newer[:-_EARLY_LAG])
            self.early_count = len(values) - _EARLY_LAG
        if self.early_count >= BLOCK or (len(values) >= BLOCK and not over):
            self._admit(self._take_block())
        elif len(values) >= 2 * BLOCK:
            del self.waiting[self.early_count * _SAMPLE.size :]

    def _samples(self) -> list[tuple[float, float]]:
        return list(_SAMPLE.iter_unpack(self.waiting))

    def _wait_with(self, samples: list[tuple[float, float]]) -> None:
        for sample in samples:
            self.waiting += _SAMPLE.pack(*sample)

    def _take_block(self) -> list[tuple[float, float]]:
        block = self._samples()[:BLOCK]
        del self.waiting[: BLOCK * _SAMPLE.size]
        return block

    def _admit(self, block: list[tuple[float, float]]) -> None:
        self.healthy_at = block[-1][0]
        eager = len(self.summaries) < _EAGER_BLOCKS * _SUMMARY.size
        if eager or self.healthy_at - self.admitted_at >= _BLOCK_PAUSE:
            self.admitted_at = self.healthy_at
            self._summarise(sorted(value for _, value in block))

    def _summarise(self, values: list[float]) -> None:
        largest = values[-_LARGEST:]
        padding = [values[0]] * (_LARGEST - len(largest))
        summary = _SUMMARY.pack(len(values), fmean(values), values[int(0.9 * len(values))], *padding, *largest)
        self.summaries = (self.summaries + summary)[-_MAX_BLOCKS * _SUMMARY.size :]
        counts, means, highs, *tails = zip(*_SUMMARY.iter_unpack(self.summaries), strict=True)
        descending = sorted((value for tail in tails for value in tail), reverse=True)
        self.count = int(sum(counts))
        self.mean = fmean(means, counts)
        self.p90 = fmean(highs, counts)
        self.p99 = descending[self.count - 1 - int(0.99 * self.count)]
        self.most = descending[0]
