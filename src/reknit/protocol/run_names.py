"""Which run names are of one kind. The supervisor learns by the kind, and a lease may be scoped to it."""

import re
from functools import lru_cache
from typing import Final

_ID: Final = re.compile(r"(?=[a-f-]{0,12}\d)[0-9a-f][0-9a-f-]{7,}|\d{3,}", re.IGNORECASE)


@lru_cache(maxsize=4096)
def without_ids(run_name: str) -> str:
    """A run name as it is learned by: `order 18342` and `order 18343` are one kind of run."""
    return _ID.sub("#", run_name)
