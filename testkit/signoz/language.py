"""SigNoz's filter language, for the stand-in server: an expression becomes a function of one row."""

import operator
import re
from functools import lru_cache

_TOKEN = re.compile(r"""\s*('(?:[^'\\]|\\.)*'|[<>!=]=|<>|[()<>=,]|[^\s()<>=!,'"]+)""", re.DOTALL)
_COMPARE = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COLUMNS = {
    "traces": {"timestamp", "trace_id", "span_id", "parent_span_id", "name", "duration_nano", "has_error"}
    | {"status_message"},
    "logs": {"timestamp", "id", "trace_id", "span_id", "body", "severity_number"},
    "metrics": set(),
}


class Invalid(Exception):
    pass


def data_type(value):
    return "bool" if isinstance(value, bool) else "string" if isinstance(value, str) else "number"


class Key:
    """`context.name:type`, where a bare name is a column, or else a resource's key, or else an attribute."""

    def __init__(self, signal, name, context="", kind=""):
        self.name = name
        self.context = context
        self.kind = kind
        self.is_column = context in ("", "span", "log") and name in _COLUMNS[signal]
        if context in ("span", "log") and not self.is_column:
            raise Invalid(f"field `{name}` not found")

    @classmethod
    def written(cls, signal, text):
        text, _, kind = text.partition(":")
        context, _, name = text.partition(".")
        if context in ("resource", "attribute", "span", "log"):
            return cls(signal, name, context, kind)
        return cls(signal, text, "", kind)

    def read(self, row):
        if self.is_column:
            return row[self.name]
        if self.context != "attribute" and self.name in row["resource"]:
            return row["resource"][self.name]
        value = None if self.context == "resource" else row["attributes"].get(self.name)
        return value if value is None or self.kind in ("", data_type(value)) else None


@lru_cache(maxsize=256)
def parse(signal, text):
    """The function, the keys that it reads, and the trace ids that it names."""
    parser = _Parser(signal, text)
    check = parser.any_of() if parser.tokens else lambda row: True
    if parser.tokens:
        raise Invalid(f"unexpected {parser.tokens[-1]}")
    return check, parser.keys, parser.traces


def _of_source(source, functions):
    """A function of a row that keeps its source, so that a whole filter can become one expression, for speed."""
    check = eval(f"lambda row: {source}", dict(functions))
    check.source = source
    check.functions = functions
    return check


def _joined(parts, word, prefix=""):
    sources = []
    functions = {}
    for part in parts:
        sources.append(getattr(part, "source", f"f{id(part)}(row)"))
        functions |= getattr(part, "functions", {f"f{id(part)}": part})
    return _of_source(f"({prefix}({f' {word} '.join(sources)}))", functions)


class _Parser:
    def __init__(self, signal, text):
        if _TOKEN.sub("", text).strip():
            raise Invalid("syntax error")
        self.signal = signal
        self.tokens = _TOKEN.findall(text)[::-1]
        self.keys = []
        self.traces = []

    def takes(self, word):
        return bool(self.tokens) and self.tokens[-1].upper() == word and bool(self.tokens.pop())

    def next(self, expected=None):
        if not self.tokens or expected not in (None, self.tokens[-1]):
            raise Invalid(f"expected {expected or 'more'}")
        return self.tokens.pop()

    def any_of(self):
        parts = [self.all_of()]
        while self.takes("OR"):
            parts.append(self.all_of())
        if len(parts) == 1:
            return parts[0]
        if not all(hasattr(part, "plain") for part in parts):  # the shortcut below is not taken under such an OR
            parts = [getattr(part, "plain", part) for part in parts]
        return _joined(parts, "or")

    def all_of(self):
        parts = [self.term()]
        while self.takes("AND"):
            parts.append(self.term())
        return parts[0] if len(parts) == 1 else _joined(parts, "and")

    def term(self):
        if self.takes("NOT"):
            return _joined([self.term()], "and", "not ")
        if self.takes("("):
            part = self.any_of()
            self.next(")")
            return part
        key = Key.written(self.signal, self.next())
        self.keys.append(key)
        negative = self.takes("NOT")
        test = self.test(key)
        if key.is_column and not negative and hasattr(test, "comparison"):
            return _of_source(f"row[{key.name!r}] {test.comparison}", {})

        if key.context == "attribute" and not negative and hasattr(test, "text") and key.kind in ("", "string"):
            return _of_source(f"row['attributes'].get({key.name!r}) == {test.text!r}", {})

        def check(row):
            return ((found := key.read(row)) is not None and test(found)) != negative

        if key.context == "resource":
            # SigNoz's own fault: it also looks for the bare value in JSON-encoded labels.
            def shortcut(row):
                return check(row) and (negative or not re.search(r'["\\<>&]', key.read(row)))

            shortcut.plain = check
            return shortcut
        return check

    def test(self, key):
        word = self.next().upper()
        if word == "EXISTS":
            return lambda found: True
        if word == "IN":
            self.next("(")
            values = {self.value(key)}
            while self.takes(","):
                values.add(self.value(key))
            self.next(")")
            return values.__contains__
        value = self.value(key)
        if word in ("ILIKE", "CONTAINS"):
            parts = re.findall(r"\\.|.", value if word == "ILIKE" else f"%{value}%", re.DOTALL)
            pattern = "".join({"%": ".*", "_": "."}.get(part) or re.escape(part[-1]) for part in parts)
            return lambda found: bool(re.fullmatch(pattern, found, re.IGNORECASE | re.DOTALL | re.ASCII))
        if word == "REGEXP":
            if re.search(r"\(\?<?[=!]|\\[1-9]", value.replace("\\\\", "")):
                raise Invalid("cannot compile re2")
            search = re.compile(value).search
            return lambda found: bool(search(found))
        if word not in _COMPARE:
            raise Invalid("full text search is not supported")
        compare = _COMPARE[word]

        def test(found):
            return data_type(found) == data_type(value) and compare(found, value)

        if key.name in ("timestamp", "duration_nano") and data_type(value) == "number":
            test.comparison = f"{'==' if word == '=' else word} {value!r}"
        if word == "=" and isinstance(value, str):
            test.text = value
        return test

    def value(self, key):
        token = self.next()
        if token.startswith("'"):
            text = token[1:-1].replace("\\\\", "\\").replace("\\'", "'")
            if key.name == "trace_id" and not key.context and self.signal == "traces":
                self.traces.append(text)
            return text
        if token in ("true", "false"):
            return token == "true"
        number = int(token) if token.lstrip("-").isdecimal() else float(token)
        return number * 10**9 if (key.name, self.signal) == ("timestamp", "traces") else number
