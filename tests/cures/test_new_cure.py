"""A new cure is one file: nothing else has to name it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import reknit

CURE = """
from reknit.cures import Cure, Option, register


@register
class CapDepth(Cure):
    name = "cap_depth"
    options = (Option("depth", int, bounds={"ge": 1}),)

    def knob_value(self, knob, lease):
        return lease.params["depth"] if knob == "depth" else None
"""

SCRIPT = """
from functools import partial

import reknit.testing
from reknit.config.model import Config
from reknit.cures import cures_applied_by
from reknit.protocol.leases import Pull
from testkit.simulated import behaviours as agent
from testkit.simulated import world as simulation

simulation.Pull = partial(Pull, cures=cures_applied_by("guard"))  # its agent lists what a real guard would

try:
    Config.model_validate(agent.live("tool_errors", {"cap_depth": {"depth": 0}}))
except ValueError as error:
    print("greater than or equal to 1" in str(error))


def behave(world, cures):
    return agent.tool_run(world, 0.5 if world.fault and "cap_depth" not in cures else agent.HEALTHY)


world = simulation.World(behave, agent.live("tool_errors", {"cap_depth": {"depth": 2}})).warm_up()
world.fault = True
world.run(900, until=lambda: world.verdicts)
print(world.incidents[0].verdict)

((lease, _),) = world.leases.values()
with reknit.testing.cure(lease.cure, **lease.params), reknit.run("answer"):
    print(lease.cure, reknit.knob("depth", 9), reknit.knob("width", 9))
"""


def test_a_cure_in_one_new_file_works_from_configuration_to_effect(tmp_path):
    shutil.copytree(Path(reknit.__file__).parent, tmp_path / "reknit")
    (tmp_path / "reknit/cures/cap_depth.py").write_text(CURE)
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.splitlines() == ["True", "healed", "cap_depth 2 9"], done.stderr
