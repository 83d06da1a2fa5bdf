"""A quick slice of `python -m benchmarks.faults`: simulated services, on a simulated clock."""

import gzip
from statistics import median

import pytest

from testkit.simulated import behaviours as agent
from testkit.simulated import scenarios
from testkit.simulated.common_rule import CommonRule


def test_a_cure_that_works_is_healed():
    assert all(scenarios.WORKS.counts(scenarios.WORKS.play(seed)) for seed in range(12))


def test_a_model_that_halves_quality_is_reverted():
    for seed in range(10):
        world = scenarios.HALVES_QUALITY.play(seed)
        assert (world.verdicts, world.leases) == (["harmful"], {})
        assert len(world.incidents) == len(world.told("page")) == 1


@pytest.mark.parametrize(
    ("trap", "verdicts"),
    list(
        zip(
            scenarios.FALSE_HEALS,
            [
                {"self_resolved"},
                {"inconclusive"},
                {"failed"},
                {"harmful"},
                {"harmful"},
                {"failed", "harmful", "inconclusive"},
                {"improved", "inconclusive"},
                {"inconclusive"},
                {"inconclusive"},
            ],
            strict=False,
        )
    ),
    ids=lambda value: getattr(value, "name", ""),
)
def test_no_trap_is_called_healed(trap, verdicts):
    given = {verdict for seed in range(10) for verdict in trap.play(seed).verdicts}
    assert given
    assert given <= verdicts


def test_the_traps_do_fool_the_common_rule():
    assert "healed" in scenarios.FALSE_HEALS[0].play(7, CommonRule).verdicts


def test_detection_is_far_sooner_than_a_fixed_threshold():
    ours = median(scenarios.time_to_cure(seed)[0] for seed in range(31))
    common = median(scenarios.time_to_cure(seed, CommonRule)[0] for seed in range(3))
    assert common > 20 * ours


def test_a_fault_that_outlasts_its_lease_stays_cured():
    assert not any(scenarios.outlasts_lease(seed) for seed in range(10))


@pytest.mark.parametrize("cures", [[agent.SWITCH], []], ids=["with a cure", "with none"])
def test_blips_wake_nobody(cures):
    config = agent.live("model_errors", *cures, max_cures_per_hour=1)
    assert scenarios.blips(2, config=config) == (0, bool(cures))


@pytest.mark.parametrize("learned", [False, True])
def test_healthy_hours_near_every_limit_have_no_incident(learned):
    assert scenarios.healthy_days(1, days=0.3, rate=0.1, learned=learned) == 0


@pytest.mark.parametrize("name", ["code", "conv"])
def test_real_request_sizes_raise_no_alarm(shared, name):
    lines = gzip.decompress((shared / f"data/azure_llm_traffic/{name}.jsonl.gz").read_bytes()).splitlines()
    assert scenarios.real_request_sizes(lines) == 0
