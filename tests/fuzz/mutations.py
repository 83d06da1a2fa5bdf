"""Valid input, spoilt in a few places. FUZZ_SCALE=50 makes a longer run."""

import json
import os
from copy import deepcopy

from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))

TEXTS = ["", " ", "\0", "a\0b", "\ud800", "é😀\u2028", "x" * 5000, "%s {0} '\"\\", "[/b]", "NaN", "-1", "1e999", "²"]
TEXTS += ["9" * 5000, "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "{}", "[1]", "null", "[" * 3000]
NUMBERS = [0, -1, 0.5, 2**31, 2**63, -(2**63) - 1, 2**64, 10**400, 1e308, -1e308, 5e-324, float("nan"), float("inf")]
_DEPTHS = (30, 90, 300, 900, 20_000)  # too deep to print, so each is a mark until the text is made
_OTHERS = [None, True, False, [], {}, [None], [[1]], ["a"], [{}], {"a": {"b": 1}}]
_OTHERS += [f"<{kind} {depth}>" for kind in ("lists", "objects", "values") for depth in _DEPTHS]


def fuzz(examples):
    """Give the test a seeded `rng`. Its fixtures serve all the examples."""
    chosen = settings(max_examples=examples * SCALE, suppress_health_check=list(HealthCheck))
    return lambda test: chosen(given(rng=st.randoms(use_true_random=True))(test))


def odd(rng, like=None):
    """Often of the right type, since that gets further."""
    if isinstance(like, str | int | float) and rng.random() < 0.6:
        return rng.choice(TEXTS if isinstance(like, str) else NUMBERS)
    return deepcopy(rng.choice(TEXTS + NUMBERS + _OTHERS))


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def mutated(rng, document):
    root = [deepcopy(document)]
    for _ in range(rng.choice((1, 1, 2, 3))):
        places = list(_places(root))
        (node, key), choice = rng.choice(places), rng.random()
        if choice < 0.75 or node is root:
            node[key] = odd(rng, node[key])
            note(f"{key} = {node[key]!a:.60}")
        elif choice < 0.82:
            other, other_key = rng.choice(places)
            node[key] = deepcopy(other[other_key])
            note(f"{key} = what {other_key} is")
        elif choice < 0.91:
            del node[key]
            note(f"no {key}")
        elif isinstance(node, dict):
            node[name := rng.choice(TEXTS)] = node.pop(key)
            note(f"{key} is named {name!a:.60}")
        else:
            node.append(deepcopy(node[key]))
            note(f"item {key} twice")
    return root[0]


def as_bytes(document):
    text = json.dumps(document)
    for depth in _DEPTHS:
        text = text.replace(f'"<lists {depth}>"', "[" * depth + "]" * depth)
        text = text.replace(f'"<objects {depth}>"', '{"a":' * depth + "1" + "}" * depth)
        text = text.replace(f'"<values {depth}>"', '{"arrayValue":{"values":[' * depth + "]}}" * depth)  # as in OTLP
    return text.encode()


def damaged(rng, content):
    at, junk = rng.randrange(len(content)), rng.randbytes(rng.choice((1, 1, 4, 40)))
    note(f"{junk!r} at byte {at}")
    head, tail = content[:at], content[at:]
    return rng.choice([head + junk + tail[len(junk) :], head + junk + tail, head + tail[len(junk) :], head, junk])


def spoilt(rng, document):
    """As JSON, or as what was JSON."""
    return as_bytes(mutated(rng, document)) if rng.random() < 0.88 else damaged(rng, as_bytes(document))
