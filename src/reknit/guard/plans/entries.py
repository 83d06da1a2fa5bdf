"""What a journal holds. Entries are only ever added, each before the thing that it announces is done.

The tags and the fields' names are stored, so neither may change.
"""

import re
from dataclasses import dataclass
from typing import Any, Final, Literal

import msgspec

from reknit.guard.plans.conditions import fields_of
from reknit.protocol.approvals import Question, State

NULL: Final = msgspec.Raw(b"null")

Outcome = Literal[
    "begun",
    "succeeded",
    "failed",  # and so had no effect
    "unknown",
    "presumed",  # unknown, and a person has said never to repeat it
    "kept",  # succeeded, and a person let a rollback pass it
    "undoing",
    "undone",
]


class Entry(msgspec.Struct, tag=True, omit_defaults=True, kw_only=True):
    """One record in a journal."""

    spent: dict[str, float] = {}  # by the run so far, in all processes


class CallBegan(Entry, tag="Began"):
    """A call that the journal follows is about to be made."""

    id: int
    run_id: str
    tool: str
    arguments: msgspec.Raw
    step: str | None
    adds: dict[str, float]
    read_only: bool = False
    approved: str | None = None  # the violation that a person allowed
    task: str = ""  # a framework's name for the piece of work that made the call, the same when that is run again
    place: str = ""  # the framework's checkpoint before it
    shared: bool = False  # another run's journal relies on it too
    shown: dict[str, Any] | None = None  # the arguments for a person, where `arguments` hides what objects hold


class CallChanged(Entry, tag="Became"):
    """A call has ended, or a person or a rollback has changed how it stands."""

    call: int
    outcome: Outcome
    result: msgspec.Raw = NULL
    recorded: bool = True  # whether the result could be written down
    real: bool = True  # false if something stood in for the tool


class CheckpointSaved(Entry, tag="Saved"):
    """A checkpoint, with the state that it holds."""

    id: str
    run_id: str
    label: str
    state: msgspec.Raw
    step: str | None
    safe: bool
    calls: int  # how many had begun
    ahead: list[int] = []  # those of them that the state knows nothing of


class ViolationFound(Entry, tag="Violated"):
    """A call broke the plan."""

    id: str
    call: str  # a digest of the task, the tool and the arguments
    sentence: str
    score: float
    clauses: list[str]  # all that an approval of it allows
    step: str | None = None  # the one that the call came nearest to


class QuestionAsked(Entry, tag="Asked"):
    """A question is about to be put to a person."""

    subject: str
    question: Question
    deadline: float


class QuestionAnswered(Entry, tag="Answered"):
    """A question was answered, ran out of time, or was withdrawn."""

    subject: str
    state: State
    note: str | None = None
    result: str | None = None


class ViolationResolved(Entry, tag="Dealt"):
    """What became of a violation, unless its call was approved and made."""

    violation: str
    action: Literal["continue", "roll_back", "stop", "overtaken"]  # the last by a graver violation of the same call
    place: str = ""


class RolledBack(Entry, tag="RolledBack"):
    """A rollback has finished."""

    run_id: str
    checkpoint: str | None  # None is the run's start


class NewTurn(Entry, tag="NewTurn"):
    """A thread is given new input. The plan's counts and the spend go on; its violations are history."""


class ProcessLeft(Entry, tag="Left"):
    """A process is done with the run; this carries what it spent since its last entry."""


AnyEntry = (
    CallBegan
    | CallChanged
    | CheckpointSaved
    | ViolationFound
    | QuestionAsked
    | QuestionAnswered
    | ViolationResolved
    | RolledBack
    | NewTurn
    | ProcessLeft
)
encode: Final = msgspec.json.Encoder().encode
decode: Final = msgspec.json.Decoder(AnyEntry).decode


@dataclass(slots=True)
class Write:
    """A call that the journal follows: every write, and each read that a step counts."""

    began: CallBegan
    state: Outcome = "begun"
    ending: CallChanged | None = None  # how the call itself ended

    @property
    def tool(self) -> str:
        """The tool's name."""
        return self.began.tool

    @property
    def arguments(self) -> dict[str, Any]:
        """The call's arguments, as plain data."""
        return msgspec.json.decode(self.began.arguments, type=dict[str, Any])

    @property
    def recorded(self) -> bool:
        """Whether the call has ended, with a result that could be written down."""
        return self.ending is not None and self.ending.recorded

    @property
    def result(self) -> Any:
        """The call's result, as plain data; None if none was recorded."""
        return msgspec.json.decode(self.ending.result if self.ending else NULL)


def _described(value: Any) -> Any:
    try:
        return fields_of(value)
    except TypeError:
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))  # an address would differ after a restart


_as_data: Final = msgspec.json.Encoder(enc_hook=fields_of).encode
_in_order: Final = msgspec.json.Encoder(enc_hook=_described, order="sorted").encode


def data(value: Any) -> msgspec.Raw:
    """A value as JSON. Raises for what JSON cannot hold."""
    return msgspec.Raw(_as_data(value))


def canonical_json(arguments: dict[str, Any]) -> msgspec.Raw:
    """Arguments as JSON that is the same for the same arguments, in any process."""
    try:
        return msgspec.Raw(_in_order(arguments))
    except (TypeError, ValueError, OverflowError, RecursionError):
        if len(arguments) == 1:
            return msgspec.Raw(_in_order({name: ascii(value) for name, value in arguments.items()}))
        return msgspec.Raw(
            _in_order({name: msgspec.json.decode(canonical_json({"": value}))[""] for name, value in arguments.items()})
        )
