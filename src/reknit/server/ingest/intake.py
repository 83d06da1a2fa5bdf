"""The way in for OTLP over either transport: a bounded queue, and the threads that decode and store."""

import asyncio
import logging
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Final, Literal, TypeVar

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.otlp import decoding
from reknit.evidence.otlp.errors import Malformed, TooLarge
from reknit.evidence.protocol import EvidenceError

Signal = Literal["traces", "logs", "metrics"]

MAX_BODY: Final = 20 * 2**20  # packed or unpacked; the OpenTelemetry Collector's own limit
MAX_WAITING: Final = 48 * 2**20  # bytes that have arrived and are not yet stored
BODY_SECONDS: Final = 60  # for a body to arrive, or senders that stall would hold all the room
RETRY_AFTER: Final = 1  # seconds
COMPRESSIONS: Final = ("identity", "gzip", "deflate")

_REQUEST_WEIGHT: Final = 16 * 2**10  # what any request counts for, so that their number is bounded too
_GROUP: Final = 2**20  # small requests share a transaction up to this size, and so one wait for the disk
_SMALL: Final = 2**17  # bytes; what a guard sends four times a second is less
_WINDOW_BITS: Final = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}
_MAX_STREAMS: Final = 64  # one after another in a packed body; exporters write one
_THREADS: Final = 2  # one decodes while the other is in the database

_DECODERS: Final[dict[Signal, Callable[[bytes, decoding.Encoding], decoding.Decoded[Any]]]] = {
    "traces": decoding.decode_traces,
    "logs": decoding.decode_logs,
    "metrics": decoding.decode_metrics,
}
_RESPONSES: Final[dict[Signal, tuple[Any, str]]] = {
    "traces": (ExportTraceServiceResponse, "rejected_spans"),
    "logs": (ExportLogsServiceResponse, "rejected_log_records"),
    "metrics": (ExportMetricsServiceResponse, "rejected_data_points"),
}

_T = TypeVar("_T")
_log = logging.getLogger("reknit.intake")


class IntakeUnavailable(Exception):
    """Nothing was stored, and the sender should try again."""


@dataclass(slots=True)
class _Job:
    signal: Signal
    body: bytes
    encoding: decoding.Encoding
    compression: str
    done: Future[Message] = field(default_factory=Future)


class Intake:
    """A bounded queue of OTLP requests, and the threads that decode and store them."""

    def __init__(self, evidence: EmbeddedEvidence, max_waiting: int = MAX_WAITING) -> None:
        self.last_refusal: tuple[float, str] | None = None
        self.refusals = 0
        self.stored = Counter[Signal]()  # records acknowledged, repeats too
        self.waiting = 0  # bytes admitted and not yet stored; only the event loop changes it
        self._evidence = evidence
        self.max_waiting = max_waiting
        self._small = deque[_Job]()
        self._large = deque[_Job]()
        self._changed = threading.Condition()
        self._stopping = False
        self._threads = [threading.Thread(target=self._work, name="intake", daemon=True) for _ in range(_THREADS)]

    def start(self) -> None:
        """Start the threads."""
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Store what is queued, and end the threads."""
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def refused(self, reason: str) -> None:
        """Note a refusal for `reknit status`: exporters seldom show their users why nothing arrives."""
        with self._changed:
            self.last_refusal = (time.time(), reason)
            self.refusals += 1

    @contextmanager
    def admission(self) -> Iterator[Callable[[int], None]]:
        """A place for one request. Call what it gives with the size of each piece of the body, as it comes."""
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            if self.waiting + size > self.max_waiting:
                raise IntakeUnavailable("the supervisor is receiving more than it can store")
            self.waiting += size
            held += size

        try:
            reserve(_REQUEST_WEIGHT)
            yield reserve
        finally:
            self.waiting -= held

    async def store(self, signal: Signal, body: bytes, encoding: decoding.Encoding, compression: str) -> Message:
        """OTLP's response, once the request is on disk. Raises `Malformed` or `IntakeUnavailable`."""
        job = _Job(signal, body, encoding, compression)
        with self._changed:
            if self._stopping:
                raise IntakeUnavailable("the supervisor is stopping")
            (self._small if len(body) < _SMALL else self._large).append(job)
            self._changed.notify()
        try:
            return await asyncio.wrap_future(job.done)
        finally:
            del job  # or a refusal's traceback would close a cycle, and keep the body until the next collection

    def _work(self) -> None:
        while self._store_group():
            pass

    def _store_group(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._small or self._large or self._stopping)
            if not (self._small or self._large):
                return False
        if not self._stopping:
            self._evidence.backpressure.wait()
        group: list[tuple[_Job, decoding.Decoded[Any]]] = []
        size = 0
        for job in self._next_jobs():
            try:
                body = _unpack(job.body, job.compression)
                size += len(body) + 2**10
                decoded = _DECODERS[job.signal](body, job.encoding)
            except Exception as error:
                # A bare copy, since a traceback holds all that was unpacked.
                job.done.set_exception(type(error)(*error.args) if isinstance(error, Malformed) else error)
                continue
            group.append((job, decoded))
            if size >= _GROUP:
                break
        self._commit(group)
        return True

    def _next_jobs(self) -> Iterator[_Job]:
        """One large request goes ahead of the small ones, so that bulk senders and guards never starve each other."""
        large = self._waiting_in(self._large)
        small = self._waiting_in(self._small)
        return chain(islice(large, 1), small, large)

    def _waiting_in(self, queue: deque[_Job]) -> Iterator[_Job]:
        while True:
            with self._changed:
                if not queue:
                    return
                job = queue.popleft()
            if job.done.set_running_or_notify_cancel():
                yield job

    def _commit(self, group: Sequence[tuple[_Job, decoding.Decoded[Any]]]) -> None:
        records: dict[Signal, list[Any]] = {signal: [] for signal in _DECODERS}
        for job, decoded in group:
            records[job.signal] += decoded.records
        try:
            if any(records.values()):
                self._evidence.add(records["traces"], records["logs"], records["metrics"])
        except EvidenceError as error:
            _log.error("%s", error)
            for job, _ in group:
                job.done.set_exception(IntakeUnavailable(str(error)))
        except Exception as error:
            if len(group) == 1:
                group[0][0].done.set_exception(error)
            else:  # one sender's trouble must not be another's
                for member in group:
                    self._commit([member])
        else:
            with self._changed:
                self.stored.update({signal: len(some) for signal, some in records.items()})
            for job, decoded in group:
                if decoded.reason:
                    self.refused(f"some {job.signal} were left out: {decoded.reason}")
                job.done.set_result(_response(job.signal, decoded))


async def in_time(body: Awaitable[_T]) -> _T:
    """A body, or `IntakeUnavailable` if it takes too long to arrive."""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            return await body
    except TimeoutError:
        raise IntakeUnavailable(f"the body did not arrive within {BODY_SECONDS} s") from None


def _response(signal: Signal, decoded: decoding.Decoded[Any]) -> Message:
    kind, rejected = _RESPONSES[signal]
    partial = {rejected: decoded.rejected, "error_message": decoded.reason} if decoded.reason else None
    response: Message = kind(partial_success=partial)
    return response


def _unpack(body: bytes, compression: str) -> bytes:
    if compression == "identity":
        return body
    parts: list[bytes] = []
    room = MAX_BODY + 1
    while body:
        if len(parts) == _MAX_STREAMS:
            raise TooLarge(f"the body holds over {_MAX_STREAMS} {compression} streams; pack it as one")
        stream = zlib.decompressobj(_WINDOW_BITS[compression])
        try:
            parts.append(stream.decompress(body, room))
        except zlib.error as error:
            raise Malformed(f"the body is not valid {compression}: {error}") from None
        room -= len(parts[-1])
        if not room:
            raise TooLarge(f"the body unpacks to more than {MAX_BODY // 2**20} MiB; send smaller batches")
        if not stream.eof:
            raise Malformed(f"the body is not valid {compression}: it ends early")
        body = stream.unused_data.lstrip(b"\0")  # gzip allows padding
    return b"".join(parts)
