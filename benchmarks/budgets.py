"""How a simulated provider's own bill compares with the budget and with what the guard records, over drawn runs."""

import argparse
import logging

from testkit.billing import play_billing_cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("reknit").setLevel(logging.ERROR)
    seeds: dict[str, list[int]] = {}
    requests = 0
    worst_share = 0.0
    worst_error = 0.0
    for case in play_billing_cases(range(options.first_seed, options.first_seed + options.cases)):
        requests += case.requests
        worst_share = max(worst_share, case.share_spent(less_surprise=True))
        worst_error = max(worst_error, case.recording_error())
        rows = {
            "Billed at least half of the budget": case.share_spent(less_surprise=False) >= 0.5,
            "Billed over the budget by more than 5%": case.share_spent(less_surprise=False) > 1.05,
            "The same, less one dense prompt's surprise": case.share_spent(less_surprise=True) > 1.05,
            "Recorded more than 2% from the bill, where usage was reported": case.recording_error() > 0.02,
            "An answer that the guard's cap cut reached the caller as whole": case.cut_answers_passed,
            "The caller saw a usage that it had not asked for": case.usage_chunks_shown,
        }
        for label, holds in rows.items():
            seeds.setdefault(label, []).extend([case.seed] if holds else [])
    print(f"| Of {options.cases:,} runs, with {requests:,} billed requests | Runs | First seeds |\n|---|---|---|")
    for label, found in seeds.items():
        print(f"| {label} | {len(found):,} | {' '.join(map(str, found[:8]))} |")
    print(f"\nLargest bill, less one surprise: {worst_share:.1%} of its budget. Largest error: {worst_error:.2%}.")


if __name__ == "__main__":
    main()
