"""Score a call that breaks the plan, explain it, and decide what becomes of it."""

import secrets
import threading
from contextlib import suppress
from hashlib import blake2b

import msgspec

from reknit.common.background import Unreachable
from reknit.guard.errors import PlanViolation
from reknit.guard.plans import approvals, rules
from reknit.guard.plans.entries import ViolationFound, ViolationResolved
from reknit.guard.plans.rules import Action, Assessment
from reknit.guard.plans.shown_arguments import with_objects
from reknit.guard.plans.spec import PlanSpec
from reknit.guard.plans.state import PlanState
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.guard.tool_calls.gate import ToolCall
from reknit.protocol import plan_names
from reknit.protocol.approvals import Question, ViolationContext


def _identity(task: str, tool: str, arguments: msgspec.Raw) -> str:
    return blake2b(ascii((task, tool)).encode() + bytes(arguments), digest_size=16).hexdigest()


def left_open(plan_state: PlanState, task: str, tool: str, arguments: msgspec.Raw) -> ViolationFound | None:
    """The undecided violation of this same call, which a resumed run comes to again. Call it under the lock."""
    for violated in plan_state.journal.undecided.values():
        if violated.id not in plan_state.claimed and violated.call == _identity(task, tool, arguments):
            return violated
    return None


class Violation:
    """A call that breaks the plan, until it has been decided what becomes of it."""

    violated: ViolationFound  # once it is scored

    def __init__(
        self,
        plan_state: PlanState,
        plan: PlanSpec,
        call: ToolCall,
        arguments: msgspec.Raw,
        assessment: Assessment,
        where: tuple[str, str],
    ) -> None:
        self.plan_state = plan_state
        self.plan = plan
        self.call = call
        self.arguments = arguments
        self.assessment = assessment
        self.where = where
        self.sentence = text(rules.explain(plan, call.name, assessment.broken))
        self._without_text = None if plan_state.exports_plan else rules.explain_without_text(call.name)
        self.rules = tuple(dict.fromkeys(one.rule for one in assessment.broken))
        self.cancelled = threading.Event()
        self.approved: str | None = None
        self.refusal: PlanViolation | None = None
        self._insight: str | None = None

    @property
    def _exported(self) -> str:
        return self._without_text or self.sentence

    def decide(self) -> Action:
        """Give `continue`, `roll_back` or `stop`. It may block, for the supervisor or for a person."""
        plan_state = self.plan_state
        run = self.plan_state.run
        call = self.call
        violated = self._scored()
        self.violated = violated
        call.span.attributes[plan_names.RULES] = ",".join(self.rules)
        action = self._respond(violated, can_ask=approvals.asks(plan_state))
        ending = ""
        if not run.guard.acts:
            run.would(call.span, self._respond(violated, can_ask=self.plan.ask), self._exported)
            action = "continue"
        elif action == "ask":
            answer = approvals.consult(plan_state, violated.id, lambda: self._question(violated), self.cancelled)
            lease = None if self.plan.ask else approvals.asking_lease(plan_state)
            if answer is not None and lease is not None:
                run.cured(call.span, lease.cure, f"asked a person about {call.name}: {answer.state}", lease)
            if answer is not None and answer.state == "approved":
                self.approved = violated.id
                return "continue"
            action = self._respond(violated, can_ask=False)
            ending = f" {approvals.outcome(answer)}"
        assert action != "ask"
        if not self.cancelled.is_set():
            plan_state.note(ViolationResolved(violated.id, action, self.where[1]))
        error = PlanViolation(self.sentence + ending)
        error.exported = self._exported + ending
        self.refusal = error
        error.run_id = run.id
        error.tool = call.name
        error.step = self.assessment.step
        error.rules = self.rules
        error.score = violated.score
        return action

    def _respond(self, violated: ViolationFound, *, can_ask: bool) -> Action:
        plan_state = self.plan_state
        again = (
            plan_state.host is not None or plan_state.callable_again
        ) and plan_state.journal.rollbacks < self.plan.replans
        return rules.respond(self.plan, self.assessment.broken, violated.score, can_ask=can_ask, can_roll_back=again)

    def _scored(self) -> ViolationFound:
        plan_state = self.plan_state
        call = self.call
        journal = self.plan_state.journal
        with plan_state.lock:
            if violated := left_open(plan_state, self.where[0], call.name, self.arguments):
                plan_state.claimed.add(violated.id)
                call.span.attributes[plan_names.SCORE] = violated.score
                self.sentence = violated.sentence
                return violated
        identity = _identity(self.where[0], call.name, self.arguments)
        clauses = [one.clause for one in self.assessment.broken]
        span = LiveSpan(plan_names.EVALUATION, {plan_names.RULES: ",".join(self.rules)}, call.span)
        context = self._context(span)
        with plan_state.recording(), plan_state.lock:
            earlier = journal.progress.violations + context.violations
            score = rules.score(self.assessment.broken, earlier)
            violated = ViolationFound(
                secrets.token_hex(6), identity, self.sentence, score, clauses, self.assessment.step
            )
            journal.add(violated)
            plan_state.claimed.add(violated.id)
        action = self._respond(violated, can_ask=approvals.asks(plan_state))
        span.set_attributes({plan_names.SCORE: score, plan_names.EARLIER: earlier, plan_names.ACTION: action})
        span.set_attribute(plan_names.STEP, plan_state.exported_step(self.assessment.step))
        call.span.attributes[plan_names.SCORE] = score
        plan_state.emit(span)
        self._explain(context.investigator)
        return violated

    def _context(self, span: LiveSpan) -> ViolationContext:
        run = self.plan_state.run
        spans_services = run.span.parent_id is not None
        if run.guard.approvals_client is None or not self.plan_state.live:
            return ViolationContext()
        found = None
        with suppress(Unreachable):
            found = run.guard.approvals_client.background(run.id, f"{run.span.trace_id:032x}", spans_services)
        if spans_services:
            span.attributes[plan_names.EVIDENCE_READ] = found is not None
        return found or ViolationContext()

    def _explain(self, investigate: bool) -> None:
        run = self.plan_state.run
        span = LiveSpan(plan_names.EXPLANATION, {plan_names.SENTENCE: self._exported}, self.call.span)
        if investigate and run.guard.approvals_client is not None:
            with suppress(Unreachable):
                self._insight = run.guard.approvals_client.insight(run.id, f"{run.span.trace_id:032x}", self._exported)
        span.set_attributes(
            {
                plan_names.LOOKUP_MADE: investigate,
                plan_names.LOOKUP_SUCCEEDED: self._insight is not None,
                plan_names.INSIGHT: self._insight,
            }
        )
        self.plan_state.emit(span)

    def _question(self, violated: ViolationFound) -> Question:
        arguments = with_objects(self.call.arguments, self.arguments) or msgspec.json.decode(self.arguments)
        more = {"score": violated.score, "insight": self._insight}
        return approvals.question(self.plan_state, "call", self.call.name, arguments, self.sentence, **more)
