"""Flush before SIGTERM ends the process, which it does without running `atexit`."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import wraps
from typing import Final

from reknit.core.workers import THREAD_PREFIX

_PATIENCE: Final = 5.0  # seconds; Docker kills after ten

_flush: Callable[[], None] | None = None
_raise_signal = signal.raise_signal


def flush_first(flush: Callable[[], None]) -> None:
    """An application's own handler is left alone, and the process still dies by the signal."""
    global _flush, _raise_signal
    if os.getpid() == 1:  # which the signal does not end
        return
    if _flush is None:
        # A server such as uvicorn has the signal while it runs, then restores the default and raises it again.
        _raise_signal, signal.raise_signal = signal.raise_signal, _raise_after_flush
    _flush = flush
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, _terminated)


def _terminated(number: int, frame: object) -> None:
    if signal.getsignal(number) is _terminated:  # else a later handler is calling the one that it replaced
        signal.signal(number, signal.SIG_DFL)  # so that a second signal ends the wait
        _raise_after_flush(number)


@wraps(signal.raise_signal)
def _raise_after_flush(number: int, /) -> None:
    try:
        if number == signal.SIGTERM and _flush is not None and signal.getsignal(number) is signal.SIG_DFL:
            # In another thread, as this one may have been interrupted while it held a lock that the flush needs.
            thread = threading.Thread(target=Context().run, args=(_flush,), name=THREAD_PREFIX + "exit", daemon=True)
            thread.start()
            thread.join(_PATIENCE)
    finally:
        _raise_signal(number)
