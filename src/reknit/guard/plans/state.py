"""What the parts that hold one run to its plan share: its journal, its lock, and its spans."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import time_ns
from typing import Any, Final, Protocol

from reknit.guard.errors import PlanViolation
from reknit.guard.plans.entries import AnyEntry, CheckpointSaved, Write
from reknit.guard.plans.journal import Journal, Store
from reknit.guard.plans.spec import PlanSpec
from reknit.guard.runs import RunState
from reknit.guard.state import ToolOptions
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.protocol import names, plan_names
from reknit.protocol.approvals import Question

_CARRIED: Final = ("usd", "tokens", "steps")


class Host(Protocol):
    """A framework that has checkpoints and pauses of its own."""

    def whereabouts(self) -> tuple[str, str]:
        """The task under way, and the checkpoint that it started from."""

    def pause(self, question: Question) -> None:
        """Suspend the run until the question is answered, by raising, if the framework can do so here."""

    def writes_to_undo(self, journal: Journal) -> list[Write]:
        """The writes made since the checkpoint that it would go back to."""

    def restore(self) -> CheckpointSaved:
        """Go back to before those writes."""


class PlanState:
    """The state of one run under its plan or its key."""

    def __init__(self, run: RunState, span: LiveSpan, plan: PlanSpec | None, key: str | None) -> None:
        self.run = run
        self.span = span
        self.plan = plan
        self.key = key
        self.live = run.guard.acts and names.FORK_OF not in run.stamps  # it may ask people, and write to disk
        self.resumable = self.live and key is not None
        self.lock = threading.Condition()  # notified when a call ends
        self.journal = Journal(self.spent)
        self.host: Host | None = None
        self.thread: str | None = None  # the framework's, with which its journal lives
        self.callable_again = False  # its work is a function, which a rollback can call again
        self.rolled_back_here = False
        self.paused = False  # by its host, until a person answers
        self.claimed: set[str] = set()  # the undecided violations that a live call is waiting on
        self.closed = threading.Event()
        self.originals: dict[int, tuple[ToolOptions, dict[str, Any], Any]] = {}  # by call: options, arguments, result

    def spent(self) -> dict[str, float]:
        """What the run has used, in all processes."""
        tally = self.run.tally
        return {what: tally.used(what) for what in _CARRIED}

    @property
    def rollback_due(self) -> bool:
        """Whether a violation has called for a rollback, and nothing has stopped the run since."""
        return self.journal.rolling_back is not None and self.run.stop is None

    @property
    def outlives_process(self) -> bool:
        """Whether another process may take up its journal."""
        return self.key is not None or self.host is not None or self.thread is not None

    @property
    def exports_plan(self) -> bool:
        """Whether the plan's words may leave the process: they may hold a user's, unless they are in code or a file."""
        return self.plan is None or self.plan.is_fixed_text or self.run.guard.settings.capture_content

    def exported_step(self, name: str | None) -> str | None:
        """A step's name for telemetry: its tool's, where the plan's words stay in the process."""
        if name is None or self.plan is None or self.exports_plan:
            return name
        return next(
            (step.tool for step, own in zip(self.plan.steps, self.plan.names, strict=True) if own == name), None
        )

    def take_up(self, store: Store) -> None:
        """Carry on from what other processes did, and spent."""
        journal = Journal(self.spent)
        tally = self.run.tally
        journal.take_up(store)
        with self.lock:
            known = self.journal.spent
            now = tally.elsewhere or {}
            self.journal = journal
            self.originals = {}
            self.claimed.clear()
            tally.elsewhere = {
                what: now.get(what, 0) + journal.spent.get(what, 0) - known.get(what, 0) for what in _CARRIED
            }
        self.guide()

    def guide(self) -> None:
        """Have the run's model calls told why it was rolled back."""
        self.run.guidance = None
        if reasons := self.journal.rollback_reasons:
            told = " ".join(dict.fromkeys(reasons))
            self.run.guidance = f"An earlier attempt was stopped and undone. {told} Find another way, within the plan."

    def note(self, entry: AnyEntry) -> None:
        """Add an entry to the journal, durably. What cannot be recorded is not done."""
        with self.recording():
            with self.lock:
                self.journal.add(entry)
            if self.journal.store is not None:
                self.journal.store.flush()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Stop the run if the code inside fails to write the journal."""
        try:
            yield
        except Exception as error:
            raise self.stop(f"The run's journal cannot be written ({type(error).__name__}: {error}).") from error

    def stop(self, why: str) -> PlanViolation:
        """Stop the run, and give the error to raise."""
        error = PlanViolation(why)
        self.run.latch(error)
        return error

    def emit(self, span: LiveSpan) -> None:
        """End one of the plan's spans, and emit it as part of the run."""
        if span.parent_id is None:  # on a thread that was not given the trace
            span.join_trace(self.span)
        span.attributes.update(self.run.stamps)
        span.ended = time_ns()
        self.run.guard.emit(span)

    def emit_checkpoint(self, span: LiveSpan, saved: CheckpointSaved | None) -> None:
        """Emit the span for saving or restoring a checkpoint. None is the run's start."""
        store = self.journal.store
        tally = self.run.tally
        as_saved = saved.spent if saved and span.name == plan_names.CHECKPOINT_CREATED else {}
        usd = as_saved.get("usd", tally.used("usd"))
        span.set_attributes(
            {
                plan_names.CHECKPOINT_ID: saved.id if saved else "start",
                plan_names.CHECKPOINT_LABEL: text(saved.label) if saved else "start",
                plan_names.STEP: saved and self.exported_step(saved.step),
                plan_names.CHECKPOINT_SPEND: float(usd) if tally.priced else None,
                plan_names.CHECKPOINT_STORE: store.name if store else "memory",
            }
        )
        self.emit(span)
