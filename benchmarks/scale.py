"""The supervisor's cost as traffic grows, and whether its alarms and verdicts hold on a sample.

`volume` and `rare` run the real supervisor against the SigNoz stand-in, on a simulated clock. The runs that could be
read are simulated, and the rest are only counted. `errors` changes the sample far more often than a supervisor would.
`embedded` is the loop on a real SQLite store. `queries` and `totals` time the real SigNoz at SIGNOZ_URL.
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import islice
from math import floor, log2
from statistics import median
from typing import Any, NamedTuple

from reknit.config.model import Config
from reknit.config.signoz import SigNoz
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.otlp.decoding import decode_traces
from reknit.evidence.protocol import Spend
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.sampled import SampledArrivals
from reknit.evidence.signoz.source import SigNozEvidence
from reknit.measures.modes import BUILT_IN
from reknit.protocol import names
from reknit.store.database import Database
from reknit.store.state import StateStore
from reknit.supervisor import Supervisor
from testkit.batches import BATCH, batches
from testkit.signoz.volume import LAG, BusyWorld, through_signoz
from testkit.simulated import behaviours as agent
from testkit.simulated import scenarios
from testkit.simulated.sampled import ResampledWorld
from testkit.simulated.world import EPOCH, Call, Cures, Ending, World

SPANS_A_RUN = 5  # two tool calls, two model calls and its own
CALLS_A_RUN = SPANS_A_RUN - 1
DELAY = 5.0  # from a span's end until SigNoz shows it
WARM_UP = 60
STORED_RUNS = 70  # a second, at least
RARE = 1e-4
PARTS = ("volume", "rare", "errors", "embedded")


class Played(NamedTuple):
    core: float
    rows: float
    one_in: int
    starts: float
    megabytes: float
    incident: float
    cure: float
    verdict: float
    healed: bool


def behave(world: BusyWorld, cures: Cures, failing: str) -> Ending:
    def tool(name: str, fault: float) -> Call:
        is_cured = "break_circuit" in cures and name == failing
        chance = fault if world.fault and name == failing and not is_cured else agent.HEALTHY
        return Call(world.chance(chance), 0.2, names.FALLBACK if is_cured else None, name)

    tools = [tool("search", 0.5), tool("refund" if world.is_rare else "fetch", 1.0)]
    failed = world.chance(0.5 if any(call.failed for call in tools) else agent.HEALTHY)
    return Ending(tools=tools, models=[Call(seconds=0.5), Call(seconds=0.5)], failed=failed)


def play(spans_a_second: int, failing: str, seed: int) -> Played:
    """The supervisor starts amid the traffic. Its first 25 s, in which it reads back, are left out of the costs."""
    runs = spans_a_second / SPANS_A_RUN
    with through_signoz(delay=DELAY) as source:
        world = BusyWorld(lambda *both: behave(*both, failing), agent.CIRCUIT, source, seed=seed, length=2)
        world.set_traffic(runs, max(0, floor(log2(runs / STORED_RUNS))), runs * CALLS_A_RUN * RARE)
        world.run_unwatched(35)
        world.run(WARM_UP - 35)
        began, used, rows = world.now, world.leader_seconds, source.signoz.rows_given
        world.run(10 + world.random.uniform(0, 10) // 1)
        world.fault = True
        fault_at = world.now
        world.run(120, until=lambda: world.cured_at)
        world.run(180, until=lambda: world.verdicts)
        (incident, *_) = (one for one in world.incidents if one.target == failing)
        seconds = world.now - began
        return Played(
            core=(world.leader_seconds - used) / seconds,
            rows=(source.signoz.rows_given - rows) / seconds,
            one_in=next(iter(source.arrivals.sampler.samples.values())).one_in(),
            starts=world.starts_reported / (world.now - world.cured_at),
            megabytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
            incident=incident.opened_at - fault_at,
            cure=world.cured_at - fault_at,
            verdict=world.now - world.cured_at,
            healed=incident.verdict == "healed",
        )


def plays(spans_a_second: int, failing: str, trials: int) -> list[Played]:
    """Each in a process of its own, whose memory is its own."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return list(pool.map(play, [spans_a_second] * trials, [failing] * trials, range(trials)))


def _seconds(values: list[float]) -> str:
    return f"{median(values):.0f} s ({min(values):.0f} to {max(values):.0f})"


def volume(trials: int, rates: list[int], failing: str) -> Iterator[tuple[str, ...]]:
    yield (
        *("Spans a second", "Runs read", "Share of a core", "Rows a second", "Memory, with the stand-in"),
        *("Starts a second", "Fault to incident", "Fault to cure", "Cure to verdict", "Healed"),
    )
    for rate in rates:
        found = Played(*map(list, zip(*plays(rate, failing, trials), strict=True)))
        yield (
            *(f"{rate:,}", f"1 in {median(found.one_in):,.0f}", f"{max(found.core):.0%}", f"{max(found.rows):,.0f}"),
            *(f"{max(found.megabytes):.0f} MB", f"{max(found.starts):.0f}", _seconds(found.incident)),
            *(_seconds(found.cure), _seconds(found.verdict), f"{sum(found.healed)} of {trials}"),
        )


def _in_sessions(kind: type[World]) -> type[World]:
    class InSessions(kind):
        def __init__(self, *given: Any, **more: Any) -> None:
            super().__init__(*given, **more)
            turns = iter(range(10**9))
            self.session = lambda: f"{more['seed']}-{id(self)}-{(next(turns) + self.random.randrange(20)) // 4}"

    return InSessions


def errors(seeds: int) -> Iterator[tuple[str, ...]]:
    yield "With a sample that keeps changing", "Counted", "Read whole", "Sampled", "Sampled, in sessions"
    kinds = (World, ResampledWorld, _in_sessions(ResampledWorld))
    wrong = [trap for trap in scenarios.FALSE_HEALS if "evidence source" not in trap.name]
    for trap in (scenarios.WORKS, scenarios.HALVES_QUALITY, *wrong):
        busy = scenarios.Trap(**vars(trap) | {"shapes": scenarios.BUSY})
        counts = (sum(busy.counts(busy.play(seed, kind)) for seed in range(seeds)) for kind in kinds)
        yield trap.name, trap.wanted or "healed, falsely", *(f"{count} of {seeds}" for count in counts)

    def incidents(kind: type[World], seed: int) -> int:
        world = kind(agent.near_each_limit(0.5), agent.FIXED_SIZES, seed=seed, rate=5, length=20)
        world.run(600, step=1)
        return len(world.incidents)

    found = (sum(incidents(kind, seed) for seed in range(seeds // 4)) for kind in kinds)
    yield "Healthy, at half of each limit", f"incidents in {seeds // 4 * 3000:,} runs", *map(str, found)


def embedded(rates: list[int], seconds: int = 70) -> Iterator[tuple[str, ...]]:
    """The store is filled between turns, on a simulated clock. Only the last 20 s of turns are timed."""
    yield "Spans a second into the store", "Runs read", "The loop's share of a core", "If it reads every span"
    for rate in rates:
        with tempfile.TemporaryDirectory() as folder, closing(Database(f"sqlite:///{folder}/reknit.db")) as database:
            yield f"{rate:,}", *_on_the_store(database, rate, seconds)


def _on_the_store(database: Database, rate: int, seconds: int) -> tuple[str, ...]:
    now = EPOCH

    def clock() -> float:
        return now

    sampled, whole = EmbeddedEvidence(database, clock), EmbeddedEvidence(database, clock)
    whole.budget = float("inf")
    supervisors = [
        Supervisor(Config(), one, StateStore(Database("sqlite://")), clock=clock) for one in (sampled, whole)
    ]
    bodies = batches(clock=clock)
    used = [0.0, 0.0]
    for second in range(seconds):
        now += 1
        sampled.add(
            [span for body in islice(bodies, rate // BATCH) for span in decode_traces(body, "protobuf").records]
        )
        for number, supervisor in enumerate(supervisors):
            began = time.process_time()
            while supervisor.tick():
                pass
            used[number] += (time.process_time() - began) / 20 * (second >= seconds - 20)
    with supervisors[0].leader_transaction() as (loop, _):
        (monitor,) = loop.monitors.values()
    return f"1 in {monitor.aggregator.sample.one_in()}", *(f"{share:.0%}" for share in used)


def queries(until: float) -> Iterator[tuple[str, ...]]:
    """The feed's requests for the 30 s before `until`, as one poll a second would make them."""
    yield "Request", "Made", "Median", "Slowest"
    timed: dict[str, list[float]] = {}
    with closing(Client(os.environ["SIGNOZ_URL"], os.environ["SIGNOZ_API_KEY"], 600)) as client:
        call: Callable[..., Any] = client.call

        def timing(method: str, path: str, body: dict[str, Any]) -> Any:
            began = time.perf_counter()
            reply = call(method, path, body)
            timed.setdefault(_purpose(body), []).append(time.perf_counter() - began)
            return reply

        client.call = timing
        arrivals = SampledArrivals(client, BUILT_IN, until - 5, LAG)
        spans = sum(len(records) for second in range(-3, 22, 3) for records in arrivals.poll(until + second))
    for purpose, times in timed.items():
        yield purpose, str(len(times)), f"{median(times):.2f} s", f"{max(times):.2f} s"
    for scope, sample in arrivals.sampler.samples.items():
        targets = (f"{target.value} 1 in {sample.one_in(target):,}" for target in sample.targets)
        yield f"{spans:,} spans read of {scope}: {', '.join([f'1 in {sample.one_in():,}', *targets])}", "", "", ""


def totals(until: float) -> Iterator[tuple[str, ...]]:
    """The other aggregate queries that a supervisor makes, over the ten minutes before `until`."""
    yield "Request", "Took", "Found"
    settings = SigNoz(otlp=os.environ["SIGNOZ_OTLP_HTTP"])
    with closing(SigNozEvidence(settings, lambda: until, timeout=600)) as evidence:
        began = time.perf_counter()
        spend = Spend.total(evidence.spend("service", since=until - 600), "")
        found = f"{spend.runs:,} runs, {spend.model_calls:,} calls, ${spend.priced_usd:,.2f}"
        yield "Spend by service", f"{time.perf_counter() - began:.2f} s", found
        began = time.perf_counter()
        runs = sum(evidence.runs_begun(until - 600, until).values())
        yield "The check for a collector's sampler", f"{time.perf_counter() - began:.2f} s", f"{runs:,} runs"


def _purpose(body: dict[str, Any]) -> str:
    specs = [one["spec"] for one in body["compositeQuery"]["queries"]]
    if body["requestType"] == "scalar":
        return f"A census, in {len(specs)} queries" if len(specs) > 2 else "A look for services with no guard"
    if body["requestType"] == "time_series":
        return "A count of the cells of long spans" if specs[0]["stepInterval"] > 5 else "A count of the cells"
    return "Rows"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=(*PARTS, "queries", "totals"), default=PARTS)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--rates", type=int, nargs="+", default=[1000, 10_000, 100_000], help="spans a second")
    parser.add_argument("--store-rates", type=int, nargs="+", default=[1024, 5120, 20_480])
    parser.add_argument("--seeds", type=int, default=120)
    parser.add_argument("--until", type=float, default=time.time(), help="when the traffic that is queried ends")
    options = parser.parse_args()
    tables = {
        "volume": lambda: volume(options.trials, options.rates, "search"),
        "rare": lambda: volume(options.trials, options.rates[-1:], "refund"),
        "errors": lambda: errors(options.seeds),
        "embedded": lambda: embedded(options.store_rates),
        "queries": lambda: queries(options.until),
        "totals": lambda: totals(options.until),
    }
    for part in options.only:
        for number, row in enumerate(tables[part]()):
            print(f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * (number == 0), flush=True)
        print()


if __name__ == "__main__":
    main()
