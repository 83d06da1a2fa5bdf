"""Switching faults from the terminal: single keys where there is one, typed lines otherwise."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Final

from reknit.demo.research.control import FaultSwitches

KEYS: Final = "1234567890"
_POSITIONS: Final = {"on": True, "off": False}


def apply_command(line: str, switches: FaultSwitches) -> None:
    """Switch a fault: `NAME on`, `NAME off`, or a name or a key alone to flip it. Raises ValueError."""
    words = line.lower().split()
    position = next((_POSITIONS[word] for word in words if word in _POSITIONS), None)
    by_key = dict(zip(KEYS, switches.faults, strict=False))
    name = "_".join(word for word in words if word not in _POSITIONS)
    switches.set(by_key.get(name, name), position)


@contextmanager
def listening(switches: FaultSwitches, complain: Callable[[str], None], stop: Callable[[], None]) -> Iterator[None]:
    """Take commands from standard input during the block."""

    def follow(commands: Iterable[str]) -> None:
        for command in filter(None, map(str.strip, commands)):
            if command.lower() in ("q", "quit"):
                stop()
                return
            try:
                apply_command(command, switches)
            except ValueError as error:
                complain(str(error))

    with _commands() as commands:
        threading.Thread(target=follow, args=(commands,), daemon=True).start()
        yield


@contextmanager
def _commands() -> Iterator[Iterable[str]]:
    # Unbuffered: a thread that waits inside sys.stdin would hold its lock while the interpreter exits.
    source = os.fdopen(0, "rb", buffering=0, closefd=False)
    if sys.platform == "win32" or not source.isatty():
        yield (line.decode(errors="replace") for line in source)
    elif os.tcgetpgrp(0) != os.getpgrp():
        yield ()  # a background job that touches the terminal is suspended
    else:
        import termios
        import tty

        before = termios.tcgetattr(0)
        tty.setcbreak(0)
        try:
            pressed = (key.decode(errors="replace") for key in iter(lambda: source.read(1), b""))
            yield (key for key in pressed if key in f"{KEYS}qQ")
        finally:
            termios.tcsetattr(0, termios.TCSADRAIN, before)
