"""All that a run has done under its plan. Its state is the sum of its entries, so another process can take it up."""

from collections.abc import Callable, Iterable
from typing import Final, Protocol

import msgspec

from reknit.guard.plans import entries
from reknit.guard.plans.entries import (
    AnyEntry,
    CallBegan,
    CallChanged,
    CheckpointSaved,
    QuestionAnswered,
    QuestionAsked,
    ViolationFound,
    ViolationResolved,
    Write,
)
from reknit.guard.plans.rules import Progress

_GIVEN_BACK: Final = ("failed", "undone")
_SUCCEEDED: Final = ("succeeded", "kept", "presumed", "undoing")
_AUDITED: Final = (CheckpointSaved, entries.RolledBack)


class Store(Protocol):
    """Where a journal's entries are kept."""

    name: str

    @property
    def behind(self) -> bool:
        """Whether something that was appended is not durable yet."""

    def load(self) -> Iterable[bytes]:
        """Its entries, oldest first."""

    def append(self, number: int, entry: bytes) -> None:
        """Add the entry with this number."""

    def flush(self) -> None:
        """Wait until all that was appended is durable."""

    def close(self) -> None:
        """Release the journal."""


class Journal:
    """A run's entries, and the state that they add up to. The caller holds one lock around every use."""

    def __init__(self, spent: Callable[[], dict[str, float]]) -> None:
        self.store: Store | None = None
        self.progress = Progress()
        self.calls: list[Write] = []
        self.checkpoints: list[CheckpointSaved] = []  # without those that a rollback went back past
        self.violations: dict[str, ViolationFound] = {}
        self.undecided: dict[str, ViolationFound] = {}
        self.unresolved: set[str] = set()  # neither approved nor rolled back
        self.questions: dict[str, QuestionAsked] = {}  # by subject
        self.answers: dict[str, QuestionAnswered] = {}
        self.rolling_back: ViolationResolved | None = None
        self.rollbacks = 0
        self.rollback_reasons: list[str] = []  # the violations that it was rolled back for
        # The steps of those, each with the steps that had been tried by then.
        self._steps_to_redo: dict[str, set[str]] = {}
        self.step: str | None = None  # the latest to succeed
        self.spent: dict[str, float] = {}
        self._spent = spent
        self._count = 0
        self._unstored: list[AnyEntry] = []
        self._resumable = True
        self._stored_states: dict[int, CheckpointSaved] = {}  # by entry number, each without its state
        self._made: dict[tuple[str, str, bytes], list[Write]] = {}  # calls that the code may come to again

    def take_up(self, store: Store) -> None:
        """Read what earlier processes wrote."""
        self.read(store.load())
        self.store = store

    def read(self, rows: Iterable[bytes]) -> None:
        """Apply stored entries. A write that had begun and not ended becomes unknown."""
        for row in rows:
            msgspec.json.decode(row)  # its raw parts too, so that damage stops the run here, with its reason
            entry = entries.decode(row)
            self._stored(entry)
            self._apply(entry)
        for call in self.calls:
            if call.state == "begun":
                self._apply(CallChanged(call.began.id, "failed" if call.began.read_only else "unknown", recorded=False))
        self.expect_again()

    def keep_in(self, store: Store) -> None:
        """Store the checkpoints and rollbacks of a run that nothing can resume; never arguments or results."""
        earlier = [entry for entry in self._unstored if isinstance(entry, _AUDITED)]
        for number, entry in enumerate(earlier):
            store.append(number, entries.encode(entry))
        self.store = store
        self._count = len(earlier)
        self._unstored = []
        self._resumable = False

    def without_dead_states(self) -> dict[int, bytes]:
        """At the run's end: the entries, by number, of checkpoints that nothing can restore, with no state."""
        live = {saved.id for saved in self.checkpoints if self._resumable}
        return {number: entries.encode(bare) for number, bare in self._stored_states.items() if bare.id not in live}

    @property
    def empty(self) -> bool:
        """Whether it has neither a store nor an entry."""
        return self.store is None and not self._unstored

    def add(self, entry: AnyEntry) -> None:
        """Store an entry and apply it. If it cannot be stored, this raises, and nothing has changed."""
        if self.store is None:
            self._unstored.append(entry)
        elif self._resumable or isinstance(entry, _AUDITED):
            entry.spent = self._spent()
            self.store.append(self._count, entries.encode(entry))
            self._stored(entry)
        self._apply(entry)

    def _stored(self, entry: AnyEntry) -> None:
        if isinstance(entry, CheckpointSaved) and entry.state != entries.NULL:
            self._stored_states[self._count] = msgspec.structs.replace(entry, state=entries.NULL)
        self.spent = entry.spent
        self._count += 1

    def expect_again(self) -> None:
        """The code starts over, so each call that still stands may come once more."""
        self._made = {}
        for call in self.calls:
            if call.state not in _GIVEN_BACK:
                self._made.setdefault(_identity(call), []).append(call)

    def skip_to(self, checkpoint: CheckpointSaved) -> None:
        """The code carries on from a checkpoint, so a call like one made before it is a new call."""
        later = {call.began.id for call in self.since(checkpoint)}
        self._made = {key: [call for call in calls if call.began.id in later] for key, calls in self._made.items()}

    def made_already(self, task: str, tool: str, arguments: msgspec.Raw) -> Write | None:
        """The earlier call that this one repeats after a restart or a rollback, if there is one."""
        if not self._made:
            return None
        calls = self._made.get((task, tool, bytes(arguments))) or self._made.get(("", tool, bytes(arguments)))
        while calls:
            if calls[0].state in ("unknown", "presumed"):
                return calls[0]  # however often it is tried
            call = calls.pop(0)
            if call.state not in _GIVEN_BACK:
                return call
        return None

    def ahead(self) -> list[int]:
        """The calls that the code has not seen the end of."""
        waiting = [call.began.id for calls in self._made.values() for call in calls]
        return waiting + [call.began.id for call in self.calls if call.state == "begun"]

    def since(self, checkpoint: CheckpointSaved | None) -> list[Write]:
        """The calls that a checkpoint's state knows nothing of. None is the run's start."""
        if checkpoint is None:
            return list(self.calls)
        return [self.calls[id] for id in sorted(checkpoint.ahead)] + self.calls[checkpoint.calls :]

    def last_safe(self) -> CheckpointSaved | None:
        """The checkpoint that a rollback goes back to; None for the run's start."""
        return next((saved for saved in reversed(self.checkpoints) if saved.safe), None)

    def left_undone(self) -> bool:
        """Whether no step stands, or one that it was rolled back for was neither made good nor replaced by another."""
        done = {step for step, times in self.progress.done.items() if times}
        return not done or any(step not in done and done <= tried for step, tried in self._steps_to_redo.items())

    def _apply(self, entry: AnyEntry) -> None:
        match entry:
            case CallBegan():
                self.calls.append(Write(entry))
                self.progress.use(entry.step, entry.adds)
                if entry.approved is not None:
                    self.undecided.pop(entry.approved, None)
                    self.unresolved.discard(entry.approved)
            case CallChanged():
                self._became(self.calls[entry.call], entry)
            case CheckpointSaved():
                if entry.safe:  # nothing goes back further, so their states need no memory
                    self.checkpoints.clear()
                elif self.checkpoints and not self.checkpoints[-1].safe:
                    self.checkpoints.pop()
                self.checkpoints.append(entry)
            case ViolationFound():
                self.violations[entry.id] = entry
                self.undecided[entry.id] = entry
                self.unresolved.add(entry.id)
                self.progress.violations += 1
            case QuestionAsked():
                self.questions[entry.subject] = entry
                self.answers.pop(entry.subject, None)
            case QuestionAnswered():
                self.answers[entry.subject] = entry
            case ViolationResolved():
                self.undecided.pop(entry.violation, None)
                if entry.action == "overtaken":
                    self.unresolved.discard(entry.violation)
                elif entry.action == "roll_back":
                    self.rolling_back = self.rolling_back or entry
                    self._note_reason(entry.violation)
            case entries.RolledBack():
                self.rolling_back = None
                self.rollbacks += 1
                self.checkpoints = [saved for saved in self.checkpoints if saved.safe]
                self.step = self.checkpoints[-1].step if self.checkpoints else None
                self.undecided.clear()
                self.unresolved.clear()
            case entries.NewTurn():
                self.rollbacks = 0
                self.progress.violations = 0
                self.undecided = {}
                self.unresolved = set()
                self.rollback_reasons = []
                self._steps_to_redo = {}

    def _became(self, call: Write, entry: CallChanged) -> None:
        began = call.began
        was = call.state
        now = entry.outcome
        if was in ("begun", "unknown") and now in ("succeeded", "failed", "unknown"):
            call.ending = entry
        call.state = now
        if now in _GIVEN_BACK and was not in _GIVEN_BACK:
            self.progress.use(began.step, began.adds, -1)
        self.progress.succeed(began.step, (now in _SUCCEEDED) - (was in _SUCCEEDED))
        if now == "succeeded":
            self.step = began.step or self.step

    def _note_reason(self, violation: str) -> None:
        reason = self.violations[violation].sentence
        step = self.violations[violation].step
        if step is not None:
            self._steps_to_redo[step] = set(self.progress.used)
        answer = self.answers.get(violation)
        if answer is not None and answer.state == "rejected":
            reason += " A person rejected it" + (f": {answer.note}" if answer.note else ".")
        self.rollback_reasons.append(reason)


def _identity(call: Write) -> tuple[str, str, bytes]:
    began = call.began  # one that a rollback has left standing will come from another task
    return "" if call.state == "kept" else began.task, began.tool, bytes(began.arguments)
