"""One user's request, and what that user got."""

from dataclasses import dataclass
from random import Random

from testkit.worlds.choices import Choices

_HEAVY_SHARE = 0.7  # of runs, from the heavy tenant
_GROUP_SHARE = 0.4  # of new sessions, in the group that a cure can hurt


@dataclass(slots=True)
class Visit:
    """One request. Reknit sees none of these fields but the session."""

    random: Random  # its own, so that the same user meets the same luck with and without a cure
    session: str
    in_group: bool
    is_harmed: bool  # by the cure, if it gets it
    patience: float | None  # seconds until its caller cancels
    finds_nothing: bool
    began: float = 0.0
    began_in_fault: bool = False
    treated: bool = False  # the cure reached it
    struck: bool = False  # the fault did
    spoiled: bool = False  # something that it was given cannot serve the user
    answered: bool = False  # the run returned, if only with an apology
    ended: bool = False
    steps: int = 0  # the further calls that the cure has made it take
    seconds: float = 0.0
    usd: float = 0.0

    @property
    def served(self) -> bool:
        """Whether the user got a whole and right answer, before leaving."""
        return self.answered and not self.spoiled


def new_visit(choices: Choices, number: int) -> Visit:
    """The world's visit of this number."""
    random = Random(choices.seed * 10**7 + number)
    session, in_group = _session(choices, number, random)
    unlucky = random.random() < choices.harm_share
    leaves_early = random.random() < choices.early_leavers
    return Visit(
        random=random,
        session=session,
        in_group=in_group,
        is_harmed=in_group if choices.effect.one_group else unlucky,
        patience=0.4 * choices.run_seconds if leaves_early else choices.deadline,
        finds_nothing=random.random() < choices.healthy_empty,
    )


def _session(choices: Choices, number: int, random: Random) -> tuple[str, bool]:
    """A visit's session, and whether that is in the group: the tenant, half of the pool, or some new sessions."""
    if choices.sessions == "pool":
        member = random.randrange(choices.pool_size)
        return f"worker-{member}", member % 2 == 0
    if choices.sessions == "heavy tenant":
        is_heavy = random.random() < _HEAVY_SHARE
        return "tenant" if is_heavy else f"chat-{number}", is_heavy
    chat = number // choices.session_runs
    return f"chat-{chat}", chat * 0.618034 % 1 < _GROUP_SHARE  # the golden ratio spreads them evenly
