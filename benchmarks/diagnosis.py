"""How often a diagnosis names a planted cause first, and how often it names one where there is none.

The services are simulated. Run as `python -m benchmarks.diagnosis [--held-back] [--worlds N]`.
"""

import argparse
import time
from statistics import fmean

from testkit.planted_worlds import HELD_BACK, NO_CAUSE, TUNED, diagnose, names_cause, supervise

STRENGTHS = (0.9, 0.6)


def planted(kinds: dict, seeds: str, worlds: int) -> None:
    print("| Cause | First, if 90% fail | If 60% fail | Another named |\n|---|---|---|---|")
    rows = []
    claims = []
    for name, cause in kinds.items():
        found = [[diagnose(cause, (seeds, name, sick, n), sick) for n in range(worlds)] for sick in STRENGTHS]
        right = [fmean(names_cause(one, cause) for one in side) for side in found]
        named = [(one.confidence, names_cause(one, cause)) for side in found for one in side if one.cause]
        rows.append([*right, sum(not is_right for _, is_right in named) / (2 * worlds)])
        claims += named
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in rows[-1])} |", flush=True)
    print(f"| All | {' | '.join(f'{fmean(column):.1%}' for column in zip(*rows, strict=True))} |\n")
    for low, high in ((0, 0.9), (0.9, 0.98), (0.98, 1)):
        if band := [is_right for confidence, is_right in claims if low <= confidence < high]:
            print(f"Confidence from {low:.0%} to {high:.0%}: right in {fmean(band):.1%} of {len(band)}")


def invented(seeds: str, worlds: int) -> None:
    print("\n| No cause | A cause named, if 90% fail | If 60% fail |\n|---|---|---|")
    for name, cause in NO_CAUSE.items():
        shares = [
            fmean(diagnose(cause, (seeds, name, sick, n), sick).cause is not None for n in range(5 * worlds))
            for sick in STRENGTHS
        ]
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


def live(kinds: dict, seeds: str, worlds: int) -> None:
    print("\n| Whole supervisor | Incidents | Right at its opening | Right 12 s after the onset | Ever wrong |")
    print("|---|---|---|---|---|")
    changes = [cause for cause in kinds.values() if cause.timing == "change" and cause.reach == 1]
    for name, causes in (("A change", changes), ("No cause", [NO_CAUSE["An outage begins"]])):
        rows = []
        for n in range(2 * worlds):
            cause = causes[n % len(causes)]
            if found := supervise(cause, (seeds, name, n), STRENGTHS[n // len(causes) % 2]):
                right = [names_cause(one, cause) if cause.attribute else one.cause is None for one in found]
                wrong = any(one.cause and not is_right for one, is_right in zip(found, right, strict=True))
                rows.append((right[0], right[-1], wrong))
        print(f"| {name} | {len(rows)} | {' | '.join(f'{fmean(column):.1%}' for column in zip(*rows, strict=True))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-back", action="store_true", help="Use the seeds and kinds that were not tuned to.")
    parser.add_argument("--worlds", type=int, default=100, help="For each kind and strength.")
    options = parser.parse_args()
    kinds = TUNED | HELD_BACK if options.held_back else TUNED
    seeds = "held back" if options.held_back else "tuned"
    began = time.process_time()
    planted(kinds, seeds, options.worlds)
    invented(seeds, options.worlds)
    live(kinds, seeds, options.worlds)
    print(f"\n{time.process_time() - began:.0f} s of processor time")


if __name__ == "__main__":
    main()
