"""The gate that every tool call passes, from `@reknit.tool` or from a framework's adapter.

    call = gate.begin(name, arguments)      # None when the guard is off; raises a ReknitError to refuse
    if call.answered: result = call.result  # an interceptor's
    elif call.fallback: ...                 # the circuit is open: run this instead of the tool
    call.end(result)                        # or call.fail(error), as an exception does inside `with call`

A refusal whose run has no `stop` (an open circuit, a blocked repeat) is worded for the model, and the run may go on.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from time import time_ns
from typing import Any, Final, Self

from reknit.common.coroutines import Steps, run_steps, run_steps_async
from reknit.cures import cure_named
from reknit.guard import outcomes, state
from reknit.guard.active import active_guard
from reknit.guard.calls import Call
from reknit.guard.errors import CircuitOpen, LoopDetected, ReknitError
from reknit.guard.limits import loops
from reknit.guard.runs import Frame, current
from reknit.guard.state import GuardState, ToolOptions
from reknit.guard.telemetry.spans import captured
from reknit.protocol import names, signs

ARGUMENTS: Final = "gen_ai.tool.call.arguments"
RESULT: Final = "gen_ai.tool.call.result"
LOOP_EVENT: Final = "reknit.loop"
_WAY_OUT: Final = "Try another way, or answer with what you have."

_DEFAULTS: Final = ToolOptions()


class Interceptor:
    """Sees each tool call of one run that the run's limits have admitted."""

    def before(self, call: "ToolCall") -> Steps[None] | None:
        """Refuse by raising (`raise call.run.latch(error)` stops the run), or stand in with `call.answer`.

        One that may block is a generator, and yields what blocks, so that it serves async calls too.
        """
        return None

    def after(self, call: "ToolCall", result: Any, error: BaseException | None) -> None:
        """Hear how a call ended: each that `before` let through, even one that a later check refused."""


class ToolCall(Call):
    """One call of a tool. Making it raises a ReknitError if a limit or a loop refuses it."""

    answered = False
    only_looks_failed = False  # by the shape or the words of its result, which do not prove that nothing was written
    result: Any = None
    news: Any = None  # what the result says, where it also holds ids that differ at every call
    fallback: Callable[..., Any] | None = None
    _fingerprint: loops.CallFingerprint | None = None
    entered = False  # the gate let it through to the tool, or to what stands in for that
    raised: BaseException | None = None  # what the tool raised, if the framework made a result of it
    returned: tuple[Any, str] | None = None  # its result and status, before a framework made a message of them
    _ran = False
    _passed: tuple[Interceptor, ...] = ()

    def __init__(
        self,
        guard: GuardState,
        name: str,
        arguments: Mapping[str, Any],
        options: ToolOptions | None,
        frame: Frame | None,
    ) -> None:
        own = {names.KIND: names.TOOL_CALL, names.OPERATION: "execute_tool", names.TOOL: name}
        super().__init__(guard, f"execute_tool {name}", own, frame)
        self.name = name
        self.arguments = arguments
        self.options = guard.settings.tools.get(name) or options or guard.tool_options(name) or _DEFAULTS
        self.activate()
        if guard.settings.capture_content:
            own[ARGUMENTS] = captured(arguments)
        self.check_latch()
        if self.span is not self.run.span:
            try:
                self._check_loop()
            except ReknitError:
                raise
            except Exception as error:
                guard.fault(f"comparing calls of {name}", error)
        self.admit(self.limits())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.fail(error)

    def answer(self, result: Any) -> None:
        """Stand in for the tool, which is then not called."""
        self.answered = True
        self.result = result

    def end(self, result: Any) -> None:
        """End the call with its result, which may itself say that it failed."""
        if self.ended:
            return
        try:
            self._read_result(result)
        except Exception as error:
            doing = "calling failed_if" if self.options.failed_if else "reading the result"
            self.guard.fault(f"{doing} of {self.name}", error)
        if self.guard.settings.capture_content:
            self.span.attributes[RESULT] = captured(result)
        self._finish(result, None)

    def fail(self, error: BaseException) -> None:
        """End the call with an exception."""
        if not self.ended:
            self.note_error(error)
            self._finish(None, error)

    def _interceptors(self) -> Sequence[Interceptor]:
        """Plans come first. They travel among the limits, and so reach all that a budget does."""
        interceptors = self.run.interceptors
        for limit in reversed(self.frame.limits):
            if isinstance(limit, Interceptor):
                interceptors = [limit, *interceptors]
        return interceptors

    def _pass(self, interceptors: Sequence[Interceptor]) -> Steps[None]:
        with self:
            for interceptor in interceptors:
                steps = interceptor.before(self)
                if steps is not None:
                    yield from steps
                self._passed += (interceptor,)
                self.span.started = time_ns()  # a wait for a person's approval must not make the tool look slow

    def _read_result(self, result: Any) -> None:
        """Stamp the result's sign. `failed_if` overrides the rule, but not a framework's flag or MCP's."""
        failed_if = self.options.failed_if
        if self.span.error is not None or outcomes.is_mcp_error(result) or (failed_if and failed_if(result)):
            sign = signs.ERROR
        else:
            sign = self.guard.signs.sign_of_result(self.name, result, read_only=self.options.read_only)
            if sign == signs.ERROR and failed_if is not None:
                sign = signs.OK
            self.only_looks_failed = sign == signs.ERROR
        self.span.attributes[signs.RESULT] = sign
        if type(result) is list:
            self.span.attributes[signs.RESULT_ITEMS] = len(result)
        if sign == signs.ERROR:
            outcomes.mark_failed(self.span, "failed_result", "the tool's result says that it failed")
            outcomes.note_returned_error(self.span, self.raised or result)

    def _check_loop(self) -> None:
        run = self.run
        self._fingerprint = loops.identify(self.name, self.arguments, read_only=self.options.read_only)
        self.follow(self._fingerprint)
        if self.options.poller:
            return
        with self.guard.lock:
            run.loops = run.loops or loops.Loops()
            action = run.loops.before(self._fingerprint)
        if action is None or not self._act_on_loop(action):
            return
        if action == "stop":
            self.refuse(run.latch(LoopDetected(f"the run kept calling {self.name} though it brought nothing new")))
        self.refuse(LoopDetected(f"{self.name} was not called again, as it brings nothing new. {_WAY_OUT}"))

    def _act_on_loop(self, action: loops.Action) -> bool:
        run = self.run
        change = f"{action}: {self.name} brings nothing new"
        lease = None
        if not self.guard.settings.stop_loops:
            lease = next((one for one in run.cures() if cure_named(one.cure).stops_loops), None)
        if not (self.guard.acts and (lease or self.guard.settings.stop_loops)):
            run.would(self.span, action, change)
            return False
        self.span.add_event(LOOP_EVENT, {outcomes.ACTION: action, names.CHANGE: change})
        if lease is not None:
            run.cured(self.span, lease.cure, change, lease)
        return True

    def _past_circuit(self) -> Self:
        self._ran = True
        if self.answered:
            self.entered = True
            return self
        for lease in self.run.cures():
            if cure_named(lease.cure).blocks_tool(self.name, lease):
                self.fallback = self.options.fallback
                self.span.attributes[names.SHORT_CIRCUIT] = names.FALLBACK if self.fallback else names.REFUSED
                change = "its fallback ran instead" if self.fallback else "it has no fallback"
                self.run.cured(self.span, lease.cure, f"{self.name} was not called; {change}", lease)
                if self.fallback is None:
                    self.refuse(CircuitOpen(unavailable(self.name)))
                break
        self.entered = True
        return self

    def _said(self, result: Any, error: BaseException | None) -> Any:
        """What the call told the agent, for comparing it with earlier calls."""
        if error is not None:
            return loops.failure(repr(error))
        said = result if self.news is None else self.news
        return said if self.span.error is None else loops.failure(said)

    def _finish(self, result: Any, error: BaseException | None) -> None:
        run = self.run
        try:
            counts = self._ran and not self.options.poller and names.BLAMELESS not in self.span.attributes
            if counts and self._fingerprint is not None and run.loops is not None:
                said = self._said(result, error)
                with self.guard.lock:
                    action = run.loops.after(self._fingerprint, said)
                if action and self._act_on_loop(action):
                    run.note = way_out(self.name)
        except Exception as fault:
            self.guard.fault(f"recording a call of {self.name}", fault)
        finally:
            for interceptor in self._passed:  # whatever else went wrong: a journal must hear how its write ended
                try:
                    interceptor.after(self, result, error)
                except Exception as fault:
                    self.guard.fault(f"recording a call of {self.name}", fault)
            with self.guard.lock:
                run.tool_calls += 1
            self.close()


def unavailable(tool: str) -> str:
    """What a model is told of a tool whose circuit is open."""
    return f"The tool {tool} is unavailable for now. Carry on without it."


def way_out(tool: str) -> str:
    """What a model is told when it repeats itself."""
    return f"Your last calls, to {tool} among others, brought nothing new. {_WAY_OUT}"


def begin(
    name: str,
    arguments: Mapping[str, Any],
    options: ToolOptions | None = None,
    frame: Frame | None = None,
    owner: GuardState | None = None,
) -> ToolCall | None:
    """Put a tool call through the gate. Gives None if the guard is off, and raises a ReknitError to refuse it.

    Args:
        name: The tool's name.
        arguments: The call's arguments, by name.
        options: The tool's own, which the guard's settings override.
        frame: The run's, for a call that is made outside that run's context.
        owner: The guard that takes the call if it is in no run; by default, the default guard.
    """
    call = _admitted(name, arguments, options, frame, owner)
    if call is None:
        return None
    if interceptors := call._interceptors():
        run_steps(call._pass(interceptors))
    return call._past_circuit()


async def begin_async(
    name: str,
    arguments: Mapping[str, Any],
    options: ToolOptions | None = None,
    frame: Frame | None = None,
    owner: GuardState | None = None,
) -> ToolCall | None:
    """`begin`, without blocking the event loop."""
    call = _admitted(name, arguments, options, frame, owner)
    if call is None:
        return None
    if interceptors := call._interceptors():
        await run_steps_async(call._pass(interceptors))
    return call._past_circuit()


def _admitted(
    name: str, arguments: Mapping[str, Any], options: ToolOptions | None, frame: Frame | None, owner: GuardState | None
) -> ToolCall | None:
    here = current.get() if frame is None else None
    if here is not None and here.run.guard is state.guard and here.run.ended is None and state.guard.on:
        return ToolCall(state.guard, name, arguments, options, here)  # the usual case, for which one look is enough
    if frame is not None and (frame.detached or frame.run.guard.standalone):
        guard = frame.run.guard
    else:
        guard = active_guard(owner)
    return ToolCall(guard, name, arguments, options, frame) if guard.on else None


# The call that a framework's adapter has put through the gate, with its tool's name.
adapted: ContextVar[tuple[str, ToolCall] | None] = ContextVar("reknit_adapted", default=None)


def passed(name: str) -> bool:
    """Whether an adapter has put this call through the gate, so that `@reknit.tool` must not count it again."""
    found = adapted.get()
    return found is not None and found[0] == name and not found[1].ended
