"""The record of a day's spending that a machine's processes share: one line of JSON in a file that they lock.

Each model call takes two turns at it, and a database's transaction would be most of the guard's time.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_TIMEOUT_SECONDS: Final = 1.0  # for another process's turn, which takes microseconds unless it is frozen
_PAUSE_SECONDS: Final = 0.0002
_BLOCK: Final = 2**14  # bytes to read at a time
_FLAGS: Final = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)


class ProcessHold(msgspec.Struct):
    """What one process's calls in flight have reserved."""

    usd: float
    tokens: int
    calls: int
    can_settle: bool  # one of them is worth waiting for
    until: float  # after this time, the process is taken to have died


class DayRecord(msgspec.Struct):
    """One service's spending on one day, as one machine knows it."""

    day: str = ""
    spender: str = ""  # the machine's id for the supervisor
    spent: dict[str, float] = {}
    holds: dict[str, ProcessHold] = {}  # by process
    elsewhere: dict[str, float] = {}  # on other machines
    other_machines: int = 0
    heard_at: float = 0.0  # when the supervisor told those two; zero once it has failed to answer
    reported: dict[str, float] = {}  # `spent`, as the supervisor last took it


_RECORD: Final = msgspec.json.Decoder(DayRecord)


class DayFile:
    """One service's record, which one process at a time edits between `begin` and `commit`. Neither raises.

    With no `path`, or one that cannot be written, the record is this process's alone.
    """

    def __init__(self, path: Path | None, warn: Callable[[str], None]) -> None:
        self._path = path
        self._warn = warn
        self._content = b"{}"  # as last read or written
        self._locked: int | None = None  # the file's descriptor, during a turn
        self._is_stuck = False  # a frozen process has the lock, and no call waits for it a second time
        if path is not None:
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                os.close(os.open(path, _FLAGS, 0o600))
            except OSError as error:
                self._report(error)
                self._path = None

    def begin(self) -> DayRecord:
        """Take this process's turn, and read the record. If the file fails, give the record as it last was."""
        if self._path is not None:
            try:
                self._locked = _open_locked(self._path, 0.0 if self._is_stuck else _TIMEOUT_SECONDS)
                self._is_stuck = False
                content = _first_line(self._locked)
                with suppress(msgspec.DecodeError):  # it is new, or the machine lost power while it was written
                    record = _RECORD.decode(content)
                    self._content = content
                    return record
            except OSError as error:
                self._is_stuck = isinstance(error, TimeoutError)
                self._end_turn()
                self._report(error)
        return _RECORD.decode(self._content)

    def commit(self, record: DayRecord) -> bool:
        """Write the record and end the turn. False if it was not stored."""
        if self._locked is None and self._path is not None:
            return False
        try:
            content = msgspec.json.encode(record)
            if self._locked is not None and content != self._content:
                os.lseek(self._locked, 0, os.SEEK_SET)
                os.write(self._locked, content + b"\n")  # one write, which a kill cannot cut in two
        except OSError as error:
            self._report(error)
            return False
        finally:
            self._end_turn()
        self._content = content
        return True

    def _end_turn(self) -> None:
        descriptor = self._locked
        self._locked = None
        if descriptor is not None:
            with suppress(OSError):
                _unlock(descriptor)  # closing is not enough if the process has just forked
                os.close(descriptor)

    def _report(self, error: Exception) -> None:
        self._warn(f"the daily budget cannot be shared through {self._path} ({error}); set REKNIT_HOME to a folder")


def _first_line(descriptor: int) -> bytes:
    """What follows it is left from a longer record."""
    content = os.read(descriptor, _BLOCK)
    while b"\n" not in content and (more := os.read(descriptor, _BLOCK)):
        content += more
    return content.partition(b"\n")[0]


def _open_locked(path: Path, timeout: float) -> int:
    """Raises OSError, also if another process keeps the lock for too long."""
    descriptor = os.open(path, _FLAGS, 0o600)
    try:
        deadline = time.monotonic() + timeout
        while not _try_lock(descriptor):
            if time.monotonic() >= deadline:
                raise TimeoutError("another process keeps it locked")
            time.sleep(_PAUSE_SECONDS)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _unlock(descriptor: int) -> None:
    if sys.platform == "win32":
        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
