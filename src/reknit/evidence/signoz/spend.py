"""Spend by service, model, run name and session, as SigNoz adds it up."""

from dataclasses import replace
from typing import Final, NamedTuple

from reknit.evidence.protocol import NO_SESSION, Dimension, Spend, judge_name
from reknit.evidence.signoz.client import PAGE, Client
from reknit.evidence.signoz.filters import Filter, both, compiled, of_service
from reknit.evidence.signoz.queries import RUNS, SPANS, Json, order, query
from reknit.measures.predicates import Not, Test, all_of
from reknit.protocol import names


class _Calls(NamedTuple):
    """A kind of call that costs money: the test for its spans, and the attributes that hold its figures."""

    test: Test
    model: str
    cost: str
    input_tokens: str
    output_tokens: str


_AGENTS: Final = _Calls(
    Test(names.KIND, "=", names.MODEL_CALL), names.REQUEST_MODEL, names.COST, names.INPUT_TOKENS, names.OUTPUT_TOKENS
)
_JUDGES: Final = _Calls(
    Test(names.JUDGE_MODEL, "exists"),
    names.JUDGE_MODEL,
    names.JUDGE_COST,
    names.JUDGE_INPUT_TOKENS,
    names.JUDGE_OUTPUT_TOKENS,
)
_KEYS: Final[dict[Dimension, str]] = {"service": names.SERVICE, "run_name": names.RUN_NAME, "session": names.SESSION}


def read_spend(
    client: Client, window: tuple[float, float], by: Dimension, service: str | None, limit: int
) -> list[Spend]:
    """The spend of the calls that began in a window, costliest first."""
    scope = service is None or of_service(service)
    found = {one.name: one for one in _by_dimension(client, window, _AGENTS, scope, by, limit)}
    for judged in _by_dimension(client, window, _JUDGES, scope, by, PAGE):
        name = judge_name(judged.name) if by == "model" else judged.name
        judged = replace(judged, name=name, judge_calls=judged.model_calls, judge_usd=judged.priced_usd)
        own = found.get(name)
        # A judged run is one of those that are counted already.
        found[name] = replace(Spend.total([own, judged], name), runs=own.runs) if own else judged
    return sorted(found.values(), key=lambda one: (-one.priced_usd, one.name))[:limit]


def _by_dimension(
    client: Client, window: tuple[float, float], calls: _Calls, scope: Filter, by: Dimension, limit: int
) -> list[Spend]:
    key = calls.model if by == "model" else _KEYS[by]
    named = by == "service" or compiled(Test(key, "exists"))
    found = _grouped(client, window, calls, both(scope, named), key, limit)
    if by == "session":
        without = both(scope, compiled(Not(Test(key, "exists"))))
        if by_service := _grouped(client, window, calls, without, names.SERVICE, PAGE):
            found.append(Spend.total(by_service, NO_SESSION))
    return found


def _grouped(
    client: Client, window: tuple[float, float], calls: _Calls, where: Filter, key: str, limit: int
) -> list[Spend]:
    where = both(compiled(calls.test), where)
    cost = f"sum(attribute.{calls.cost})"
    sums = (RUNS, SPANS, f"sum(attribute.{calls.input_tokens})", f"sum(attribute.{calls.output_tokens})")
    used = Not(all_of(Test("@error", "=", True), Not(Test(calls.input_tokens, ">", 0))))

    def count(name: str, narrowing: Filter) -> Json:
        return query(name, both(where, narrowing), SPANS, by=[key], limit=PAGE)

    totals, unpriced = client.scalars(
        *window,
        query("A", where, cost, *sums, by=[key], order=order(cost, direction="desc"), limit=min(limit, PAGE)),
        count("B", compiled(all_of(Not(Test(calls.cost, "exists")), used))),
    )
    estimated = []
    if totals and calls is _AGENTS:
        (estimated,) = client.scalars(*window, count("A", compiled(Test(names.ESTIMATED, "=", True))))
    with client.reading():
        unpriced_by_name = {row[0]: row[1] for row in unpriced}
        estimated_by_name = {row[0]: row[1] for row in estimated}
        return [
            Spend(
                name=str(name or ""),
                runs=int(runs),
                model_calls=int(spans),
                unpriced_calls=int(unpriced_by_name.get(name, 0)),
                input_tokens=int(sent or 0),
                output_tokens=int(received or 0),
                priced_usd=float(usd or 0),
                estimated_calls=int(estimated_by_name.get(name, 0)),
            )
            for name, usd, runs, spans, sent, received in totals
        ]
