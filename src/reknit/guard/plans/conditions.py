"""Expressions on a call's arguments, in the Common Expression Language: it has no side effects, and always ends."""

import re
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from math import inf
from typing import Any, Final

import msgspec

LONGEST: Final = 1000  # characters
MOST_LOOPS: Final = 2

_LOOP: Final = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(")
_FIELD: Final = re.compile(r"\bargs\b(?:\.(\w+)\b(?!\s*\())?")
_COMPARISONS: Final = frozenset({"_<_", "_<=_", "_>_", "_>=_"})
_PLAIN: Final = frozenset({str, int, float, bool, type(None)})


class Unevaluable(Exception):
    """An expression cannot be evaluated on a call. The message names the cause, and quotes no argument."""


class Expression:
    """A compiled expression on `args`. Making one raises a ValueError that says how to mend it."""

    __slots__ = ("_fields", "_run", "is_limit", "source")

    def __init__(self, source: str) -> None:
        import cel  # late: it takes longer to load than all of Reknit

        if len(source) > LONGEST:
            raise ValueError(f"an expression may have {LONGEST} characters; `require` takes a list of shorter ones")
        if len(_LOOP.findall(source)) > MOST_LOOPS:
            raise ValueError(f"{source!r} loops more than {MOST_LOOPS} times; `require` takes a list of simpler ones")
        try:
            program = cel.compile(source)
        except ValueError as error:
            problem = str(error).partition("ERROR: ")[2].partition("\n")[0].removeprefix("<input>:")[:120]
            advice = "Write it like args.price <= 400 && args.to in ['LIS', 'OPO']"
            raise ValueError(f"{source!r} is not an expression ({problem}). {advice}") from None
        for name in program.variables():
            if name != "args" and not re.search(rf"\(\s*{re.escape(name)}\s*,", source) and name.isidentifier():
                raise ValueError(f"{source!r} uses {name!r}; write args.{name} for an argument, or '{name}' for text")
        fields = set(_FIELD.findall(source))
        self.source = source
        self._run = program.execute
        self._fields = None if "" in fields else tuple(fields)
        self.is_limit = not _COMPARISONS.isdisjoint(program.functions())

    def __reduce__(self) -> tuple[Any, ...]:
        return compiled, (self.source,)  # a compiled program cannot be pickled

    def holds(self, arguments: Mapping[str, Any]) -> bool:
        """Whether it is true of these arguments. Raises Unevaluable."""
        value = self._value(arguments)
        if type(value) is not bool:
            raise Unevaluable("it gives neither true nor false")
        return value

    def amount(self, arguments: Mapping[str, Any]) -> float:
        """Its value for these arguments, which must be zero or more. Raises Unevaluable."""
        value = self._value(arguments)
        if type(value) not in (int, float) or not 0 <= value < inf:  # a negative price must not make room
            raise Unevaluable("it does not give an amount of zero or more")
        return float(value)

    def _value(self, arguments: Mapping[str, Any]) -> Any:
        try:
            # Only what it reads is converted, so a long or foreign argument beside it costs and breaks nothing.
            read = {}
            for name in arguments if self._fields is None else self._fields:
                if name in arguments:
                    value = arguments[name]
                    read[name] = value if type(value) in _PLAIN else _builtins(value)
            return self._run({"args": read})
        except KeyError:
            raise Unevaluable("it reads an argument that the call does not have") from None
        except TypeError:
            raise Unevaluable("an argument is not of the type that it needs") from None
        except RuntimeError:
            raise Unevaluable("it uses a function that does not exist, or does not take such an argument") from None
        except Exception as error:
            raise Unevaluable(type(error).__name__) from None


@lru_cache(maxsize=4096)
def compiled(source: str) -> Expression:
    """The expression for a source, compiled once."""
    return Expression(source)


def fields_of(value: Any) -> Any:
    """msgspec's hook for pydantic's models and NumPy's numbers."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not plain data")


def _builtins(value: Any) -> Any:
    return msgspec.to_builtins(value, builtin_types=(Decimal, datetime, bytes), enc_hook=fields_of)
