"""What a run may do. A plan is plain data, checked where it is written."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from math import inf
from types import FrameType
from typing import Any, ClassVar, Final, NamedTuple, Self

from reknit.guard.plans.conditions import Expression, compiled

MOST_STEPS: Final = 500
MOST_CONDITIONS: Final = 20  # of one step
LONGEST_WAIT: Final = 30 * 86400
_CALLERS: Final = 6  # Python frames in which a plan's words are looked for


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= sys.float_info.max


@dataclass(frozen=True)
class Step:
    """Calls of one tool that a plan allows.

    Args:
        tool: The tool's name.
        times: At most this many; None for any number.
        require: Conditions on the arguments, such as "args.price <= 400".
        adds: What each call adds to the plan's totals, such as {"fares": "args.price"}.
        after: The steps that must have succeeded first.
        name: By which `after` and explanations know it; by default the tool's.

    Example:
        reknit.Step("book_flight", times=1, require="args.price <= 400")
    """

    tool: str
    _: KW_ONLY
    times: int | None = 1
    require: str | Sequence[str] = ()
    adds: Mapping[str, str] = field(default_factory=dict)
    after: str | Sequence[str] = ()
    name: str | None = None

    is_fixed_text: ClassVar[bool]  # of each step: the program spells out its words

    def __post_init__(self) -> None:
        if not isinstance(self.tool, str) or not self.tool.strip():
            raise ValueError(f'a step needs the name of a tool, as in Step("book_flight"), not {self.tool!r}')
        if self.times is not None and (type(self.times) is not int or self.times < 0):
            raise ValueError(f"times must be a whole number, or None (in a file, `any`), not {self.times!r}")
        if not isinstance(self.name, str | None):
            raise ValueError(f"a step's name must be text, not {self.name!r}")
        if not isinstance(self.adds, Mapping) or not all(isinstance(source, str) for source in self.adds.values()):
            raise ValueError("adds maps a total to an expression, as in {'fares': 'args.price'}")
        _set(self, tool=self.tool.strip(), require=_texts(self.require, "require"), after=_texts(self.after, "after"))
        _set(self, adds=dict(self.adds))
        if len(sources := (*self.require, *self.adds.values())) > MOST_CONDITIONS:
            raise ValueError(f"a step may have {MOST_CONDITIONS} conditions")
        for source in sources:
            compiled(source)
        _set(self, is_fixed_text=_are_literals([*sources, *self.adds, *filter(None, [self.name])]))


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The score, from 0 to 1, at which each response begins. Below `ask`, the call goes ahead."""

    ask: float = 0.25
    roll_back: float = 0.7
    stop: float = 0.9

    def __post_init__(self) -> None:
        scores = (self.ask, self.roll_back, self.stop)
        if not all(map(_is_amount, scores)) or not 0 < self.ask <= self.roll_back <= self.stop <= 1:
            raise ValueError("thresholds must keep to 0 < ask <= roll_back <= stop <= 1")


class Allowance(NamedTuple):
    """A step, ready for checking."""

    name: str
    number: int
    times: float
    require: tuple[Expression, ...]
    adds: tuple[tuple[str, Expression], ...]
    after: tuple[str, ...]
    before: tuple[str, ...]  # the steps that close this one once they begin


@dataclass(frozen=True)
class PlanSpec:
    """A plan's data, checked as it is made. `reknit.Plan` explains each field."""

    goal: str
    steps: Sequence[Step]
    _: KW_ONLY
    ordered: bool = False
    totals: Mapping[str, float] = field(default_factory=dict)
    reads: Sequence[str] | None = None
    ask: bool = False
    ask_timeout: float = 900.0
    replans: int = 2
    thresholds: Thresholds | Mapping[str, float] = Thresholds()

    is_fixed_text: ClassVar[bool]  # of each plan: its words stand in the program or a file, and so are no user's

    def __post_init__(self) -> None:
        if not isinstance(self.goal, str) or not self.goal.strip():
            raise ValueError("a plan needs a goal, in words")
        if not isinstance(self.steps, list | tuple) or not all(isinstance(step, Step) for step in self.steps):
            raise ValueError("steps must be a list of steps; an empty one allows no write")
        if len(self.steps) > MOST_STEPS:
            raise ValueError(f"a plan may have {MOST_STEPS} steps")
        for name in ("ordered", "ask"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if not _is_amount(self.ask_timeout) or not 0 < self.ask_timeout <= LONGEST_WAIT:
            raise ValueError(f"ask_timeout must be a number of seconds, up to 30 days, not {self.ask_timeout!r}")
        if type(self.replans) is not int or self.replans < 0:
            raise ValueError(f"replans must be a whole number, not {self.replans!r}")
        if not isinstance(self.totals, Mapping):
            raise ValueError("totals maps a name to its limit, as in {'fares': 400}")
        _set(self, steps=tuple(self.steps), totals=dict(self.totals))
        _set(self, reads=None if self.reads is None else _texts(self.reads, "reads"))
        if not isinstance(self.thresholds, Thresholds):
            _set(self, thresholds=Thresholds(**_known(Thresholds, self.thresholds, "thresholds")))
        self._check_totals()
        self._check_order()
        _set(self, is_fixed_text=_are_literals([self.goal]) and all(step.is_fixed_text for step in self.steps))

    @classmethod
    def from_data(cls, data: object) -> Self:
        """Make a plan from parsed JSON or YAML."""
        given = _known(cls, data, "a plan")
        if not isinstance(listed := given.get("steps"), list):
            raise ValueError("a plan needs a list of steps; `steps: []` allows no write")
        steps = []
        for number, entry in enumerate(listed[: MOST_STEPS + 1], 1):
            try:
                options = _known(Step, {"tool": entry} if isinstance(entry, str) else entry, "a step")
                if options.get("times", 1) is None:  # a value left out by accident must not lift the limit
                    raise ValueError("times is empty; give a number, or `any`")
                if options.get("times") == "any":
                    options["times"] = None
                steps.append(Step(options.pop("tool", None), **options))
            except ValueError as error:
                raise ValueError(f"step {number}: {error}") from None
        given["steps"] = steps
        return cls(given.pop("goal", None), **given)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Each step's; a second unnamed step of one tool is `tool#2`."""
        seen: Counter[str] = Counter()
        names = []
        for step in self.steps:
            seen[step.tool] += 1
            names.append(step.name or (step.tool if seen[step.tool] == 1 else f"{step.tool}#{seen[step.tool]}"))
        return tuple(names)

    @cached_property
    def in_words(self) -> tuple[str, ...]:
        """Each step, for a person."""
        lines = []
        for step in self.steps:
            often = {None: "any number of times", 0: "never", 1: "once"}.get(step.times, f"up to {step.times} times")
            parts = [step.tool, often, *(f"after {name}" for name in step.after)]
            parts += [f"if {source}" for source in step.require]
            parts += [f"with {total} at most {self.totals[total]:,} in all" for total in step.adds]
            lines.append(", ".join(parts))
        return tuple(lines)

    @cached_property
    def allowances(self) -> Mapping[str, Sequence[Allowance]]:
        """The steps, ready for checking, by tool."""
        found: dict[str, list[Allowance]] = {}
        possible = [(index, self.names[index]) for index, step in enumerate(self.steps) if step.times != 0]
        for index, step in enumerate(self.steps):
            earlier = [name for other, name in possible if other < index] if self.ordered else []
            allowance = Allowance(
                name=self.names[index],
                number=index + 1,
                times=inf if step.times is None else step.times,
                require=tuple(map(compiled, step.require)),
                adds=tuple((total, compiled(source)) for total, source in step.adds.items()),
                after=(*step.after, *earlier),
                before=self.names[index + 1 :] if self.ordered else (),
            )
            found.setdefault(step.tool, []).append(allowance)
        return found

    def _check_totals(self) -> None:
        added = {total for step in self.steps for total in step.adds}
        for total, limit in self.totals.items():
            if not _is_amount(limit):
                raise ValueError(f"the total {total!r} must be a plain number, such as 1200, not {limit!r}")
            if total not in added:
                raise ValueError(f"no step adds to the total {total!r}; give one adds={{{total!r}: 'args.price'}}")
        for total in added - self.totals.keys():
            raise ValueError(f"a step adds to {total!r}, which is not among the plan's totals")

    def _check_order(self) -> None:
        for name, count in Counter(self.names).items():
            if count > 1:
                raise ValueError(f"two steps are called {name!r}")
        for index, step in enumerate(self.steps):
            for name in step.after:
                if name not in self.names[:index]:
                    raise ValueError(f"step {index + 1} comes after {name!r}, but no step above it has that name")


def _are_literals(texts: Iterable[str]) -> bool:
    """Whether the code on the call stack has each text as a literal or a constant. Others may hold a user's words."""
    missing = {text.strip() for text in texts}
    code: FrameType | None = sys._getframe(2)
    for _ in range(_CALLERS):
        if code is None or not missing:
            break
        variables = code.f_globals.copy()  # unlike `list(...items())`, a copy lets no other thread in
        named = [value for name, value in variables.items() if str(name).isupper()]
        for constant in (*code.f_code.co_consts, *named):
            items = constant if type(constant) is tuple else (constant,)
            missing.difference_update(item.strip() for item in items if type(item) is str)
        code = code.f_back
    return not missing


def _set(record: object, **values: object) -> None:
    vars(record).update(values)


def _texts(value: object, what: str) -> tuple[str, ...]:
    items = (value,) if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) and item.strip() for item in items):
        raise ValueError(f"{what} must be text, or a list of texts, not {value!r}")
    return tuple(item.strip() for item in items)


def _known(kind: type[Any], given: object, what: str) -> dict[str, Any]:
    known = [one.name for one in fields(kind)]
    if not isinstance(given, Mapping):
        raise ValueError(f"{what} takes {', '.join(known)} by name")
    for key in given.keys() - known:
        from difflib import get_close_matches  # late: `import reknit` must stay quick

        near = get_close_matches(str(key), known, 1)
        advice = f"did you mean {near[0]!r}?" if near else f"it takes {', '.join(known)}"
        raise ValueError(f"{what} has no key {key!r}; {advice}")
    return dict(given)
