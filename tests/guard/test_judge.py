import json
import threading

import pytest

import reknit
import reknit.testing
from reknit.guard.judging import grounding, judge
from reknit.protocol import names
from tests.guard.fakes import Provider, completion, lease, reply


class Judge(Provider):
    def __init__(self):
        self.keys = []
        super().__init__()
        self.says('{"grade": 4}')

    def says(self, text):
        answer = completion(2000, 10, "gpt-4o-mini")
        answer["choices"][0]["message"]["content"] = text
        self.respond = lambda request: reply(answer)

    def answer(self, path, headers, body):
        self.keys.append(headers.get("Authorization"))
        return super().answer(path, headers, body)


@pytest.fixture
def bench(monkeypatch):
    server = Judge()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "openai-secret")
    yield server
    server.close()


def judged(answer="Returns are s3cret.", sources=("Returns are free.",), **options):
    with reknit.run("answer"):
        return reknit.judge(answer, sources, **{"model": "gpt-4o-mini", "share": 1, **options})


def warnings(supervisor):
    reknit.shutdown()
    return next(pull for pull in supervisor.pulls if pull.leaving).warnings


def test_the_score_comes_after_the_run_with_its_own_cost_and_no_cure_or_budget_reaches_it(supervisor, bench):
    reknit.init(service="support", budget=reknit.Budget(steps=0))
    supervisor.grant(lease("switch_model", models={"gpt-4o-mini": "o3"}))
    respond, ended = bench.respond, threading.Event()
    bench.respond = lambda request: ended.wait(60) and respond(request)
    assert judged(question="Are returns free?")
    ended.set()
    run, score = supervisor.flushed()
    assert (score[names.SCORE_NAME], score[names.SCORE_VALUE]) == ("groundedness", 0.75)
    assert (score[names.RUN_ID], score.parent, score[names.TREATED]) == (run.id, run.id, "L1")
    assert (run[names.RUN_COST], score[names.JUDGE_COST]) == (0, pytest.approx(2000 * 0.15e-6 + 10 * 0.6e-6))
    (point,) = supervisor.metrics[names.COST].histogram.data_points
    assert point.sum == score[names.JUDGE_COST]
    (request,) = bench.requests
    assert request["model"] == "gpt-4o-mini"
    assert json.loads(request["messages"][1]["content"]) == {
        "sources": ["Returns are free."],
        "question": "Are returns free?",
        "answer": "Returns are s3cret.",
    }
    assert not any(b"s3cret" in body for body in supervisor.bodies)


def test_it_judges_its_share_of_runs(guarded, bench):
    picked = sum(judged(share=0.1) for _ in range(600))
    assert 25 < picked < 100  # over four standard deviations
    assert not any(judged(share=0) for _ in range(50))
    assert len(guarded.flushed("score")) == picked


def test_the_key_in_the_environment_goes_only_to_its_own_endpoint(guarded, bench):
    judged(), judged(base_url=bench.url + "/"), judged(base_url=bench.url, api_key="own")
    reknit.shutdown()
    assert set(bench.keys) == {"Bearer openai-secret", None, "Bearer own"}


@pytest.mark.parametrize(
    ("said", "score"),
    [
        ('{"grade": 5}', 1),
        ('```json\n{"grade": "1"}\n```', 0),
        ('<think>Perhaps grade: 2.</think>{"grade": 3}', 0.5),
        ("**Grade:** 4.", 0.75),
        (" 5\n", 1),
        ('{"grade": 10}', None),
        ('{"grade": 0.5}', None),
        ('{"grade": 4.5}', None),
        ("2 of the claims hold.", None),
        (None, None),
    ],
)
def test_a_grade_is_read_as_models_write_it_and_never_guessed(said, score):
    assert grounding.score_in(said) == score


@pytest.mark.parametrize("trouble", ["HTTP 429", "no grade"])
def test_a_judge_that_fails_gives_no_score_and_says_so(guarded, bench, trouble):
    bench.says("I cannot say.")
    if trouble == "HTTP 429":
        bench.respond = lambda request: reply({}, 429)
    judged()
    (warning,) = warnings(guarded)
    assert trouble in warning
    assert guarded.spans("score") == []
    assert [run.failed for run in guarded.spans("run")] == [False]


def test_what_it_cannot_take_is_skipped_and_reported(guarded, bench, monkeypatch):
    assert not reknit.judge("Yes.", "Yes.", model="m", share=1)
    assert not judged(sources="x" * judge.LONGEST)
    monkeypatch.setattr(judge, "BACKLOG", 0)
    assert not judged()
    with reknit.testing.cure("limit_runs"):
        assert not judged()
    outside, long, behind = warnings(guarded)
    assert ("outside any run" in outside, "characters" in long, "keep up" in behind) == (True,) * 3
    assert bench.requests == []


def test_a_run_that_has_ended_can_be_judged_and_a_script_waits_for_its_score(supervisor, bench, python):
    python("""
        import reknit
        reknit.init()
        with reknit.run("answer") as run:
            pass
        reknit.judge("Yes \\ud800.", {"policy": "Yes."}, model="our-own", share=1, run=run)
    """)
    (score,) = supervisor.spans("score")
    assert (score[names.JUDGE_INPUT_TOKENS], names.JUDGE_COST in score) == (2000, False)


@pytest.mark.parametrize(
    "mistake", [{"share": 10}, {"sources": None}, {"answer": {"text": "Yes."}}, {"base_url": "localhost:8080"}]
)
def test_misuse_is_refused_even_when_the_run_is_not_picked(mistake):
    with pytest.raises((ValueError, TypeError), match=next(iter(mistake))):
        judged(**{"share": 0, **mistake})
