"""How a library's package declares its patch, and the helpers that patches share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from reknit.guard.active import active_guard
from reknit.guard.errors import ReknitError


@dataclass(frozen=True, slots=True)
class PatchTarget:
    """A module of a library, and the module of ours that changes it once it has been imported."""

    module: str
    patcher: str  # below `reknit.integrations`; its `patch(module)` makes the change
    distribution: str | None = None
    tested: tuple[str, ...] = ()  # versions, or their first parts
    beside: str | None = None  # another of its modules, where an application may have a package of the same name


@dataclass(slots=True, eq=False)
class Patch:
    """All that the guard changes in one library, under the name by which a user switches it off.

    A change is never taken back, since another library may have wrapped it. So each wrapper checks its patch.
    """

    name: str
    targets: tuple[PatchTarget, ...]
    when_off: str  # what is lost without it
    enabled: bool = True
    applied: set[PatchTarget] = field(default_factory=set)

    def active(self) -> bool:
        """Whether its wrappers should act on a call made here."""
        return self.enabled and active_guard().on

    def in_force(self) -> bool:
        """Whether it is on and its first target is patched, so that an explicit adapter must not count calls too."""
        return self.enabled and self.targets[0] in self.applied


def require(owner: object, *names: str) -> None:
    """Raise while patching, where it is reported, if a private name that calls will need has gone."""
    for name in names:
        getattr(owner, name)


def unless_refused(patch: Patch, should_retry: Callable[..., bool]) -> Callable[..., bool]:
    """Wrap a framework's test of whether to try again, so that it never retries the guard's refusal."""

    @wraps(should_retry)
    def decide(*args: Any, **kwargs: Any) -> bool:
        if patch.enabled and any(isinstance(arg, ReknitError) for arg in args):
            return False
        return should_retry(*args, **kwargs)

    return decide
