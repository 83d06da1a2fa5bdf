"""The generated-worlds benchmark: how often Reknit's verdicts are true, in worlds drawn from seeds.

python -m benchmarks.worlds [--worlds 5000] [--first-seed 0] [--jobs 1] [--where scores=none] [--by fault_name]
python -m benchmarks.worlds --replay SEED
"""

import argparse
import gc
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, fields
from functools import partial
from itertools import count, islice

from testkit.worlds.choices import Choices, draw
from testkit.worlds.clock import EPOCH
from testkit.worlds.play import HORIZON, Outcome, play
from testkit.worlds.table import Share, Table
from testkit.worlds.visits import Visit

_SEEDS_SHOWN = 15
_MOST_DRAWS = 1000  # for each world that is asked for


def play_seed(seed: int, *, full: bool, horizon: int) -> tuple[Outcome, float]:
    """A world's outcome, and the processor time that it took."""
    logging.disable(logging.WARNING)
    began = time.process_time()
    try:
        outcome, _ = play(draw(seed), full=full, horizon=horizon)
    except Exception as error:
        error.add_note(f"in the world of seed {seed}")
        raise
    return outcome, time.process_time() - began


def seeds_where(first: int, conditions: Sequence[str], worlds: int) -> list[int]:
    """The first seeds whose choices meet conditions such as `scores=none`."""
    wanted = [condition.partition("=") for condition in conditions]

    def meets(seed: int) -> bool:
        return all(str(getattr(draw(seed), name)) == value for name, _, value in wanted)

    return list(islice(filter(meets, islice(count(first), _MOST_DRAWS * worlds)), worlds))


def table_lines(outcomes: Sequence[Outcome], by: Sequence[str]) -> Iterator[str]:
    """The table, and then the seeds that each row got wrong, counted by each choice in `by`."""
    rows = Table(outcomes).rows()
    yield "| | Target | Measured |\n|---|---|---|"
    for name, target, figure in rows:
        yield f"| {name} | {target} | {figure} |"
    for name, _, figure in rows:
        if not (isinstance(figure, Share) and figure.wrong_seeds):
            continue
        seeds = " ".join(map(str, figure.wrong_seeds[:_SEEDS_SHOWN]))
        yield f"\n{name}\n  wrong in {len(figure.wrong_seeds):,}, first: {seeds}"
        for choice in by:
            totals = Counter(getattr(one.choices, choice) for one in (*figure.hits, *figure.others))
            wrong = Counter(getattr(draw(seed), choice) for seed in figure.wrong_seeds)
            yield f"  by {choice}: " + ", ".join(f"{key} {n}/{totals[key]}" for key, n in wrong.most_common())


def replay(seed: int, *, full: bool, horizon: int) -> None:
    """Print one world: its choices, its timeline, what users got, and the truth."""
    logging.disable(logging.WARNING)
    outcome, world = play(draw(seed), full=full, horizon=horizon)
    print(outcome.choices, end="\n\n")
    timeline = [(at, f"world: {what}") for at, what in world.log]
    for incident in world.incidents:
        about = f"{incident.failure} of {incident.target}"
        timeline += [(stage.at - EPOCH, f"{about}, {stage.name}: {stage.summary}") for stage in incident.stages]
    for at, what in sorted(timeline, key=lambda entry: entry[0]):
        print(f"{at:9.1f} s  {what}")
    for incident in world.incidents:
        for cure in incident.treatments:
            print(f"\n{cure.cure}, ended because {cure.ended_because}: {cure.judgement}")
    ended = [visit for visit in world.visits if visit.ended]
    print("\nIn this play:")
    print("  no fault:", _served([one for one in ended if not one.began_in_fault and not one.treated]))
    print("  fault:   ", _served([one for one in ended if one.began_in_fault and not one.treated]))
    print("  treated: ", _served([one for one in ended if one.treated]))
    if outcome.truth:
        print(f"\nThe truth is {outcome.truth.kind!r}: {outcome.truth}")
    print({key: value for key, value in asdict(outcome).items() if key not in ("choices", "truth")})


def _served(visits: Sequence[Visit]) -> str:
    if not visits:
        return "no runs"
    served = sum(visit.served for visit in visits) / len(visits)
    seconds = sum(visit.seconds for visit in visits) / len(visits)
    usd = sum(visit.usd for visit in visits) / len(visits)
    return f"{served:.0%} of {len(visits):,} served, in {seconds:.2f} s and for ${usd:.4f} a run"


def main() -> None:
    names = [field.name for field in fields(Choices)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--worlds", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes; the figures do not depend on it")
    parser.add_argument("--where", action="append", default=[], metavar="CHOICE=VALUE", help="play only such worlds")
    parser.add_argument("--by", action="append", default=[], choices=names, help="count the wrong worlds by a choice")
    parser.add_argument("--replay", type=int, metavar="SEED", help="tell the story of one world")
    parser.add_argument("--full", action="store_true", help="use HTTP, OTLP and SQLite, at several times the cost")
    parser.add_argument("--horizon", type=int, default=HORIZON, help="the runs for which a verdict is awaited")
    options = parser.parse_args()
    if options.replay is not None:
        replay(options.replay, full=options.full, horizon=options.horizon)
        return
    for condition in options.where:
        if condition.partition("=")[0] not in names:
            parser.error(f"--where {condition}: the choices are {', '.join(names)}")
    seeds = seeds_where(options.first_seed, options.where, options.worlds)
    gc.freeze()  # the libraries' objects, which every full collection would walk again
    gc.set_threshold(50_000)
    play_one = partial(play_seed, full=options.full, horizon=options.horizon)
    if options.jobs == 1:
        played = list(map(play_one, seeds))
    else:
        with ProcessPoolExecutor(options.jobs) as pool:
            played = list(pool.map(play_one, seeds, chunksize=10))
    outcomes = [outcome for outcome, _ in played]
    runs = sum(outcome.runs for outcome in outcomes)
    print(f"{len(outcomes):,} worlds, {runs:,} runs, {sum(cost for _, cost in played):,.0f} s of processor time\n")
    print("\n".join(table_lines(outcomes, options.by)))


if __name__ == "__main__":
    main()
