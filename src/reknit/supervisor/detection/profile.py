"""What diagnosis needs of a run's calls: how each was set up, what it used, and how it failed."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Final, NamedTuple

import msgspec

from reknit.evidence.attributes import amount, count, label
from reknit.protocol import names, plan_names, signs
from reknit.protocol.records import Span

_MAX_USAGES: Final = 16  # of one run, after which only another model or tool gets its own
_MAX_FAILURES: Final = 6  # and the same for its failures
_MOST_KEPT: Final = 48  # of either
_SETUP_KEYS: Final = (
    *(names.MODEL, names.REQUEST_MODEL, names.RESPONSE_MODEL, names.PROVIDER, names.AGENT),
    *(signs.SYSTEM_FINGERPRINT, signs.PROVISIONAL_FINGERPRINT, signs.TOOLS_FINGERPRINT, signs.SETTINGS_FINGERPRINT),
)
_PART_KEYS: Final = (signs.SYSTEM_TOKENS, signs.TOOLS_TOKENS, signs.HISTORY_TOKENS, signs.RESULTS_TOKENS)


class CallSetup(NamedTuple):
    """What a call went to, and with which versions. What is not known is empty."""

    kind: str
    target: str  # the tool, or the model that the agent asked for
    sent_to: str = ""
    answered_by: str = ""
    provider: str = ""
    agent: str = ""
    system: str = ""
    provisional_system: str = ""
    tools: str = ""
    settings: str = ""
    is_backup: bool = False  # it went to a backup under failover


class CallUsage(msgspec.Struct, gc=False):
    """The totals of one run's calls with the same setup."""

    setup: CallSetup
    after_error: bool  # the first came after a failed span, so it may be an effect
    calls: int = 0
    seconds: float = 0.0
    usd: float = 0.0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    items: int = 0  # in a tool's results that were lists


class CallFailure(NamedTuple):
    """How a call or a run failed, or the sign of a bad answer."""

    kind: str
    target: str
    seconds: float
    error_type: str = ""
    status: int = 0
    place: str = ""
    returned_type: str = ""  # of the exception that a result held
    answer: str = ""
    finish: str = ""
    broken_rules: str = ""  # of a plan
    span_id: str = ""
    parent_id: str | None = None

    @classmethod
    def of(cls, span: Span, kind: str, target: str) -> "CallFailure":
        """What a span says of its failure."""
        get = span.attributes.get
        return cls(
            kind,
            target,
            span.duration,
            error_type=_text(get(names.ERROR_TYPE)) or ("failed" if span.error else ""),
            status=count(get(names.HTTP_STATUS)),
            place=_text(get(names.ERROR_PLACE)),
            returned_type=_text(get(names.RETURNED_ERROR)),
            answer=_text(get(signs.ANSWER)),
            finish=_text(get(signs.FINISH)),
            broken_rules=_text(get(plan_names.RULES)),
            span_id=span.span_id,
            parent_id=span.parent_id,
        )


class RunProfile(msgspec.Struct, gc=False):
    """One run's calls, summed up in bounded room."""

    release: str | None = None
    usages: tuple[CallUsage, ...] = ()
    failures: tuple[CallFailure, ...] = ()
    largest_prompt: int = 0  # tokens
    prompt_parts: tuple[int, ...] = ()  # of that prompt: the system prompt, the tools, the history and the results
    results_by_tool: str = ""
    answer_tokens: int | None = None  # of the model call that ended last
    answered_at: float = 0.0

    def add(self, span: Span, kind: str, *, after_error: bool) -> None:
        """Count a model call or a tool call."""
        attributes = span.attributes
        get = attributes.get
        self.release = span.version
        is_model = kind == names.MODEL_CALL
        try:
            if is_model:
                setup = _model_setup(names.FAILOVER in attributes, *map(get, _SETUP_KEYS))
            else:
                setup = _tool_setup(get(names.TOOL))
        except TypeError:  # a list where a name belongs
            return
        if span.error or get(signs.ANSWER, signs.OK) != signs.OK or plan_names.RULES in attributes:
            self._add_failure(span, kind, setup.target)
        usage = self._usage(setup, after_error)
        if usage is None:
            return
        usage.calls += 1
        usage.seconds += span.duration
        if is_model:
            self._add_tokens(span, usage)
        else:
            usage.items += count(get(signs.RESULT_ITEMS))

    def of_kind(self, kind: str) -> Iterator[CallUsage]:
        """The usages of models, or of tools."""
        return (usage for usage in self.usages if usage.setup.kind == kind)

    def _add_failure(self, span: Span, kind: str, target: str) -> None:
        kept = self.failures
        if len(kept) < _MAX_FAILURES or (len(kept) < _MOST_KEPT and all(one.target != target for one in kept)):
            self.failures += (CallFailure.of(span, kind, target),)

    def _usage(self, setup: CallSetup, after_error: bool) -> CallUsage | None:
        for usage in self.usages:
            if usage.setup == setup:
                return usage
        if len(self.usages) >= _MAX_USAGES:
            for usage in self.usages:
                if usage.setup[:3] == setup[:3]:  # the same model, with other versions
                    return usage
        if len(self.usages) >= _MOST_KEPT:
            return None
        self.usages += (CallUsage(setup, after_error),)
        return self.usages[-1]

    def _add_tokens(self, span: Span, usage: CallUsage) -> None:
        get = span.attributes.get
        prompt = count(get(names.INPUT_TOKENS))
        answer = count(get(names.OUTPUT_TOKENS))
        usage.usd += amount(get(names.COST)) or 0.0
        usage.input_tokens += prompt
        usage.cached_tokens += count(get(names.CACHE_READ_TOKENS))
        usage.output_tokens += answer
        if not prompt and span.error:  # it may have been refused for its length
            prompt = sum(count(get(key)) for key in _PART_KEYS)
        if prompt > self.largest_prompt:
            self.largest_prompt = prompt
            self.prompt_parts = tuple(map(count, map(get, _PART_KEYS)))
            self.results_by_tool = _text(get(signs.RESULTS_BY_TOOL))
        if answer and (ended := span.start + span.duration) >= self.answered_at:
            self.answered_at = ended
            self.answer_tokens = answer


def _text(value: object) -> str:
    return "" if value is None else label(value)


@lru_cache(maxsize=4096)  # so that runs share one copy
def _model_setup(is_backup: bool, *given: object) -> CallSetup:
    asked, sent, answered, provider, agent, system, provisional, tools, settings = map(_text, given)
    return CallSetup(
        names.MODEL_CALL,
        asked,
        sent or asked,
        answered,
        provider,
        agent,
        system,
        provisional,
        tools,
        settings,
        is_backup,
    )


@lru_cache(maxsize=4096)
def _tool_setup(name: object) -> CallSetup:
    return CallSetup(names.TOOL_CALL, _text(name))
