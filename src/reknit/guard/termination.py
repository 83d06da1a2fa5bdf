"""Flush before the process ends without running `atexit`: by SIGTERM, or by `os._exit` as forked workers do.

A signal's handler runs in the main thread between any two instructions, so it must need nothing that thread holds.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import wraps
from typing import Final, NoReturn

from reknit.common.background import LONGEST_FLUSH, THREAD_PREFIX
from reknit.guard import state

_FLUSH_TIMEOUT_SECONDS: Final = 5.0  # seconds; Docker kills after ten
_REMIND_AFTER: Final = 0.5


class _ThisThread(threading.local):
    flushing = False
    terminated = False  # while it was flushing
    held_back = False  # SIGTERM, while it forks


_this_thread = _ThisThread()
_one_flush = threading.RLock()
_flush: Callable[[], None] | None = None
_wakeup: int | None = None  # the pipe to which Python reports this worker's signals
_raise_signal = signal.raise_signal
_exit = os._exit


def flush_first(flush: Callable[[], None]) -> None:
    """Have `flush` called before SIGTERM or `os._exit` ends the process.

    An application's own handler is left alone, and the process still ends as it would have.
    """
    global _flush, _raise_signal, _exit
    if _flush is None:
        _exit = os._exit
        os._exit = _exit_after_flush
        # A server such as uvicorn has the signal while it runs, then restores the default and raises it again.
        _raise_signal = signal.raise_signal
        signal.raise_signal = _raise_after_flush
    _flush = flush
    if _ends_the_process(signal.SIGTERM):
        with suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, _terminated)
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(flush, lambda _: _watch_worker())  # if this process is about to become a worker
        _watch_worker()


@contextmanager
def flushing() -> Iterator[None]:
    """One flush at a time. A SIGTERM that interrupts it takes effect when it is done."""
    _this_thread.flushing = True
    try:
        with _one_flush:
            yield
    finally:
        _this_thread.flushing = False
        if _this_thread.terminated:
            _raise_signal(signal.SIGTERM)


def _ends_the_process(number: int) -> bool:
    return number == signal.SIGTERM and signal.getsignal(number) is signal.SIG_DFL and os.getpid() != 1


def _terminated(number: int, frame: object) -> None:
    if signal.getsignal(number) is not _terminated:  # a later handler is calling the one that it replaced
        return
    signal.signal(number, signal.SIG_DFL)  # so that a second signal ends the wait
    if _this_thread.flushing:
        _this_thread.terminated = True
        _start("exit", _terminate_later)
    else:
        _raise_after_flush(number)


def _terminate_later() -> None:
    time.sleep(_FLUSH_TIMEOUT_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


@wraps(signal.raise_signal)
def _raise_after_flush(number: int, /) -> None:
    try:
        if _ends_the_process(number):
            _flush_aside(_FLUSH_TIMEOUT_SECONDS)
    finally:
        _raise_signal(number)


@wraps(os._exit)
def _exit_after_flush(status: int) -> NoReturn:
    try:
        _flush_aside(LONGEST_FLUSH + _FLUSH_TIMEOUT_SECONDS)
    finally:
        _exit(status)


def _flush_aside(timeout: float) -> None:
    """In another thread, so that the wait has an end. This one never resumes, so it gives up its locks."""
    assert _flush is not None
    locks = [guard.lock for guard in state.all_guards()]
    for lock in (*locks, _one_flush):
        with suppress(RuntimeError):
            while True:
                lock.release()
    _start("exit", _flush).join(timeout)


def _start(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=Context().run, args=(work,), name=THREAD_PREFIX + name, daemon=True)
    thread.start()
    return thread


def _watch_worker() -> None:
    """Python misses a signal that comes just as the main thread blocks, or that another thread takes.

    A pool sends only one, to a worker that waits for a lock which is never released, and then waits for it for ever.
    """
    global _wakeup
    if _wakeup is not None or os.name != "posix" or not sys.modules["multiprocessing"].parent_process():
        return
    if signal.getsignal(signal.SIGTERM) is not _terminated or threading.current_thread() is not threading.main_thread():
        return
    heard, _wakeup = os.pipe()
    os.set_blocking(_wakeup, False)
    if (theirs := signal.set_wakeup_fd(_wakeup)) != -1:
        signal.set_wakeup_fd(theirs)
        return
    main = threading.get_ident()

    def remind() -> None:
        while numbers := os.read(heard, 512):
            if signal.SIGTERM in numbers:
                time.sleep(_REMIND_AFTER)
                if signal.getsignal(signal.SIGTERM) is _terminated:
                    signal.pthread_kill(main, signal.SIGTERM)

    _start("signals", remind)


def _before_fork() -> None:
    """A new child forgets the signals that it has caught so far, so SIGTERM waits until it is ready."""
    if signal.getsignal(signal.SIGTERM) is _terminated:
        _this_thread.held_back = signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _let_through() -> None:
    if _this_thread.held_back:
        _this_thread.held_back = False
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _in_child() -> None:
    global _one_flush, _wakeup
    _one_flush = threading.RLock()
    if _wakeup is not None:
        theirs = signal.set_wakeup_fd(-1)  # ours leads to the parent
        if theirs != _wakeup:
            signal.set_wakeup_fd(theirs)
    _wakeup = None
    _let_through()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_let_through, after_in_child=_in_child)
