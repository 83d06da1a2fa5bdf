"""Which of a busy service's runs are read. A run's id alone decides, so how the run goes cannot.

At level k, the runs whose ids end in k zero bits are read: one in 2**k. Each level's runs are among the last level's.
"""

import os
from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import count
from typing import Final

MAX_LEVEL: Final = 16
DIGITS: Final = MAX_LEVEL // 4  # at the end of an id, that decide
HEX: Final = "0123456789abcdef"
SESSION_RUNS: Final = 50  # a session's first runs, which are read together or not at all
_MAX_SESSIONS: Final = 10_000  # whose runs are counted
_LOW_BITS: Final = (1 << MAX_LEVEL) - 1


def depth(run_id: str) -> int:
    """The highest level at which a run is read. One whose id does not end in hex digits is always read."""
    ending = run_id[-DIGITS:]
    if len(ending) < DIGITS or ending.strip(HEX):
        return MAX_LEVEL
    bits = int(ending, 16) | 1 << MAX_LEVEL
    return (bits & -bits).bit_length() - 1


def endings(level: int) -> list[str]:
    """How the ids in hex that are read at a level end. All the endings have the same length."""
    zeros, bits = divmod(level, 4)
    firsts = [digit for digit in HEX if int(digit, 16) % 2**bits == 0] if bits else [""]
    return [first + "0" * zeros for first in firsts]


def id_in_session(run_id: int, session: str) -> int:
    """A random id for a run, with the ending that its session's runs share.

    Later runs keep their own endings, or a session that is much of the traffic would be read whole or never. So do a
    process's first runs, since one that is started for each job never learns which sessions those are.
    """
    if next(_runs_of(os.getpid())) < SESSION_RUNS:
        return run_id
    digest = blake2b(session.encode(errors="replace"), digest_size=8).digest()
    if next(_runs_of(digest)) >= SESSION_RUNS:
        return run_id
    return run_id & ~_LOW_BITS | int.from_bytes(digest) & _LOW_BITS or run_id


@lru_cache(maxsize=_MAX_SESSIONS)
def _runs_of(session_or_process: bytes | int) -> Iterator[int]:
    return count()
