"""What a guard does under a rollout's lease that it does not under a cure's."""

from dataclasses import replace

import reknit
from reknit.guard.handle import state_of
from reknit.protocol import names
from reknit.protocol.leases import position_of
from tests.guard.fakes import completion, lease, reply

ROLLOUT = replace(lease("set_knob", holdout=0.9, values={"docs": 5}), keeps_sides=True)


def treated(sessions):
    found = set()
    for session in sessions:
        with reknit.run("answer", session=session):
            if reknit.knob("docs", 15) == 5:
                found.add(session)
    return found


def test_sessions_keep_their_sides_as_it_widens_and_new_ones_take_the_new_share(guarded):
    here, elsewhere, new = ([f"{name}{number}" for number in range(60)] for name in "abc")
    guarded.grant(ROLLOUT)
    first = treated(here)
    held = tuple(position_of(ROLLOUT.id, session) for session in elsewhere)
    guarded.grant(replace(ROLLOUT, holdout=0.05, held_sessions=held))
    guarded.grant(replace(ROLLOUT, holdout=0.05))  # they are sent once
    assert treated(here) == first and len(first) < 15
    assert treated(elsewhere) == set()
    assert len(treated(new)) > 50


def test_a_run_that_is_under_way_is_left_alone(guarded):
    with reknit.run("answer"):
        guarded.grant(replace(ROLLOUT, holdout=0.0))
        assert reknit.knob("docs", 15) == 15


def test_the_judge_scores_the_share_that_it_asks_for_on_the_control_too(guarded, provider):
    def is_judged(share=0):
        with reknit.run("answer"):
            return reknit.judge("Yes.", "It is so.", model="gpt-4o-mini", share=share, base_url=provider.url)

    grade = completion()
    grade["choices"][0]["message"]["content"] = '{"grade": 4}'
    provider.respond = lambda request: reply(grade)
    assert not is_judged()
    guarded.grant(replace(ROLLOUT, holdout=1.0, judge_share=1.0))
    assert is_judged() and is_judged(share=1)
    picked = [span.attributes[names.JUDGE_PICKED_BY] for span in guarded.flushed(names.SCORE)]
    assert sorted(picked) == ["code", names.ROLLOUT]


def test_a_float_knob_is_marked_where_its_value_would_pass_for_a_whole_number(guarded):
    with reknit.run("answer") as run:
        for name, value in {"temperature": 1.0, "top_p": 0.5, "docs": 1}.items():
            reknit.knob(name, value)
    marks = [key for key in state_of(run).span.attributes if key.startswith(names.WHOLE_FLOAT_PREFIX)]
    assert marks == [names.WHOLE_FLOAT_PREFIX + "temperature"]
