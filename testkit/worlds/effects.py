"""The kinds of cure: what a cure really does to the runs that get it."""

from dataclasses import dataclass

from testkit.worlds.responses import (
    LOOK_UP_ORDER,
    NO_REPLY,
    NO_RESULT,
    NOT_READY,
    SEARCH_AGAIN,
    STALE_ORDER,
    WRONG_REPLY,
    Reply,
    Result,
)


@dataclass(frozen=True, slots=True)
class Effect:
    """One kind of cure.

    A world uses one of its `results` where the cure is a fallback, and one of its `replies` for any other cure.
    They go to the users whom it harms, who are a random share of all unless it harms `one_group`.
    """

    weight: float = 1
    ends_fault: bool = True
    ignored: bool = False  # a proxy sends every request to the first model, and the reply says so
    more_steps: bool = False
    harms_second_step: bool = False  # the first step goes well, and the agent makes do with that
    one_group: bool = False
    needs_scores: bool = False  # nothing else can show its harm
    replies: tuple[Reply, ...] = ()
    results: tuple[Result, ...] = ()


_NOT_FOUND = Reply(status=404, error="The model does not exist or you do not have access to it.")
_BAD_REQUEST = Reply(status=400, error="Unsupported parameter: 'temperature'.")
_CACHE_MISS = Result(error=KeyError)

EFFECTS = {
    "works": Effect(weight=4),
    "does nothing": Effect(ends_fault=False),
    "is ignored": Effect(ends_fault=False, ignored=True),
    "hangs": Effect(replies=(NO_REPLY,), results=(NO_RESULT,)),
    "fails fast": Effect(replies=(_NOT_FOUND, _BAD_REQUEST), results=(_CACHE_MISS,)),
    "blanks": Effect(
        replies=(
            Reply(""),
            Reply(None),
            Reply("\n\n"),
            Reply("Returns are free for", finish_reason="length"),
            Reply(tool_arguments='{"query": "retu', finish_reason="tool_calls"),
        ),
        results=(Result([]), Result(None), Result(""), Result("Error: cache is empty")),
    ),
    "refuses": Effect(
        replies=(
            Reply("I'm sorry, but I can't help with that."),
            Reply("I am unable to assist with this request."),
            Reply(refusal="I can't help with that request."),
            Reply("", finish_reason="content_filter"),
        ),
        results=(Result({"error": "access denied"}), Result("Error: 403 Forbidden")),
    ),
    "takes more steps": Effect(more_steps=True),
    "hurts one group": Effect(
        one_group=True,
        replies=(_NOT_FOUND, Reply(""), _BAD_REQUEST),
        results=(_CACHE_MISS, Result(None), Result("Error: no cache for this account")),
    ),
    "loops": Effect(replies=(Reply(SEARCH_AGAIN),), results=(NOT_READY,)),
    "stops halfway": Effect(harms_second_step=True, replies=(_BAD_REQUEST, _NOT_FOUND), results=(_CACHE_MISS,)),
    "breaks another tool": Effect(replies=(Reply(LOOK_UP_ORDER),), results=(STALE_ORDER,)),
    "answers wrongly": Effect(
        needs_scores=True,
        replies=(WRONG_REPLY,),
        results=(Result([{"title": "Returns", "text": "Returns are free for 90 days."}]),),
    ),
}
