"""The gateway beside other proxies, each on one core in the same run. docs/benchmarks.md has the method."""

import argparse
import os
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.gateway import healing, load, proxies
from benchmarks.speed.processes import cpu_seconds, scratch
from reknit.gateway.server import allow_files
from testkit.gateway.replay import recorded_conversations, replay

PEERS = ("litellm", "portkey", "tensorzero")
LOADS = {"2 KB": load.prompt(2000), "100 KB": load.prompt(100_000), "stream": load.prompt(2000, stream=True)}
CALLS = {"2 KB": [LOADS["2 KB"]], "100 KB": [LOADS["100 KB"]], "200th turn": load.conversation(200, 100_000)}
ROUNDS = 3
TIMED_CALLS = 150
_SETTLING_SECONDS = 0.5  # for what a proxy does after its answers, such as sending telemetry


def rates(target, body, seconds):
    """Answers a second by the clock, and for each second of the proxy's processor time."""
    used = cpu_seconds(target.process)
    answers, took = uvloop.run(load.saturate(target, body, seconds))
    time.sleep(_SETTLING_SECONDS)
    return answers / took, answers / (cpu_seconds(target.process) - used)


def throughput(targets, seconds):
    print("Answers a second: by the clock, and by the proxy's processor time")
    for name, body in LOADS.items():
        rounds = {target.name: [] for target in targets}
        for _ in range(ROUNDS):
            for target in [target for target in targets if target.name in rounds]:
                try:
                    rounds[target.name].append(rates(target, body, seconds))
                except load.WrongAnswer as error:
                    print(f"  {name:11}{target.name:11}fails: {error}")
                    del rounds[target.name]
        for proxy, measured in rounds.items():
            by_clock, by_processor = map(median, zip(*measured, strict=True))
            print(f"  {name:11}{proxy:11}{by_clock:8,.0f}{by_processor:8,.0f}", flush=True)


def latency(direct, targets):
    print("Milliseconds: added to the median call, and of the proxy's processor time for each call")
    for name, bodies in CALLS.items():
        for target in targets:
            used = cpu_seconds(target.process)
            base, through = uvloop.run(load.median_seconds([direct, target], bodies, TIMED_CALLS))
            time.sleep(_SETTLING_SECONDS)
            each = (cpu_seconds(target.process) - used) / TIMED_CALLS / len(bodies)
            print(f"  {name:11}{target.name:11}{1000 * (through - base):8.2f}{1000 * each:8.2f}", flush=True)


def speed(options):
    allow_files(2000)
    with scratch() as folder, ExitStack() as stack:
        direct = stack.enter_context(proxies.provider(folder))
        url = f"http://127.0.0.1:{direct.port}/v1"
        with proxies.reknit(folder, url) as fresh:
            megabytes = uvloop.run(load.with_open_streams(fresh, 1000, fresh.megabytes))
        print(f"Reknit with 1,000 open streams: {megabytes:.0f} MB", flush=True)
        targets = [stack.enter_context(proxies.reknit(folder, url))]
        for peer in PEERS:
            if path := getattr(options, peer):
                targets.append(stack.enter_context(getattr(proxies, peer)(folder, url, os.path.abspath(path))))
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for target in targets:
            uvloop.run(load.saturate(target, LOADS["2 KB"], options.seconds))  # to warm up
        latency(direct, targets)
        throughput(targets, options.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("speed", "runs", "healing"))
    parser.add_argument("--litellm", metavar="PATH", help="its `litellm` command")
    parser.add_argument("--portkey", metavar="PATH", help="its build/start-server.js")
    parser.add_argument("--tensorzero", metavar="PATH", help="a Python that has its wheel")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each round of each cell")
    parser.add_argument("--trials", type=int, default=5, help="agents on each side, for `healing`")
    options = parser.parse_args()
    if options.part == "speed":
        speed(options)
    elif options.part == "runs":
        print(replay(recorded_conversations(Path(os.environ["REKNIT_SHARED"]))))
    else:
        for way, (cure, verdict) in healing.measure(options.trials).items():
            print(f"{way:9}fault to cure {cure:5.1f} s, to verdict {verdict:5.1f} s")


if __name__ == "__main__":
    main()
