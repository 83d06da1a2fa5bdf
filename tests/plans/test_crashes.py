import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("crashing.py")


def look_and_answer(desk, folder, asked):
    """As a careful person would: by looking at what really happened."""
    world = folder / f"{asked['service']}.txt"
    lines, (value,) = world.read_text().splitlines(), asked["arguments"].values()
    if asked["kind"] == "call":
        return desk.answer("reject", asked)
    if asked["kind"] == "unknown_write":
        happened = f"{asked['tool'].removesuffix('_flight')} {value}" in lines
        return desk.answer("reject", asked, result=None) if happened else desk.answer("approve", asked)
    assert asked["kind"] == "unknown_compensation"
    if f"release {value}" not in lines:
        world.write_text("\n".join([*lines, f"release {value}", ""]))
    return desk.answer("approve", asked)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["plain", "langgraph"])
def test_a_kill_at_any_point_loses_no_checkpoint_and_repeats_no_write(desk, tmp_path, kind):
    answered = []
    with subprocess.Popen([sys.executable, SCRIPT, tmp_path, kind], stdout=subprocess.PIPE) as agents:
        try:
            while agents.poll() is None:
                # The graph's own application answers its interrupts.
                mine = [asked for asked in desk.pending() if (kind, asked["kind"]) != ("langgraph", "call")]
                answered += [look_and_answer(desk, tmp_path, asked) for asked in mine]
                time.sleep(0.03)
            endings = json.load(agents.stdout)
        finally:
            agents.kill()
    assert len(endings) > 35
    for name, status in endings.items():
        effects = [line for line in (tmp_path / name).read_text().splitlines() if line != "saved"]
        assert (name, status, effects) == (name, 0, ["hold visa", "hold seat", "release seat", "hold car", "book 320"])
    asked = Counter((one["service"], one["kind"]) for one in answered)
    assert max(asked.values()) == 1
    kinds = Counter(kind for _, kind in asked)
    assert (kinds["unknown_write"], kinds["unknown_compensation"]) == (4 * 4, 4)  # four points around each effect
