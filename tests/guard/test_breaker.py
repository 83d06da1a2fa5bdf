from reknit.guard.model_calls.breaker import FAILURES_TO_OPEN, Breaker


def admitted(breaker, now):
    call = object()
    assert breaker.admits(call, now)
    return call


def opened():
    breaker = Breaker()
    for _ in range(FAILURES_TO_OPEN):
        breaker.failed(admitted(breaker, 0), 0)
    return breaker


def test_failures_between_answers_do_not_open_it():
    breaker = Breaker()
    for _ in range(3):
        for _ in range(FAILURES_TO_OPEN - 1):
            breaker.failed(admitted(breaker, 0), 0)
        breaker.answered(1)
    assert not breaker.is_open


def test_one_probe_goes_at_a_time_and_one_that_never_ends_is_replaced():
    breaker = opened()
    admitted(breaker, 1)
    assert not breaker.admits(object(), 100)
    admitted(breaker, 121)


def test_a_probe_that_showed_nothing_is_followed_at_once():
    breaker = opened()
    breaker.withdrawn(admitted(breaker, 1), 1)
    admitted(breaker, 1)
    assert breaker.is_open


def test_calls_that_were_under_way_do_not_put_off_the_probe():
    breaker = Breaker()
    for call in [admitted(breaker, 0) for _ in range(50)]:
        breaker.failed(call, 0)
    admitted(breaker, 1)


def test_callers_that_give_up_count_only_where_an_answer_was_overdue():
    breaker = Breaker()
    breaker.answered(4)
    for _ in range(FAILURES_TO_OPEN):
        breaker.given_up(admitted(breaker, 0), 5, 5)
    assert not breaker.is_open
    for _ in range(FAILURES_TO_OPEN):
        breaker.given_up(admitted(breaker, 0), 12, 12)
    assert breaker.is_open


def test_calls_that_hang_open_it_before_they_time_out():
    breaker = Breaker()
    breaker.answered(2)
    for _ in range(FAILURES_TO_OPEN):
        admitted(breaker, 0)
    admitted(breaker, 29)
    assert not breaker.admits(object(), 30)


def test_a_model_that_has_never_answered_may_just_be_slow():
    breaker = Breaker()
    for _ in range(FAILURES_TO_OPEN):
        admitted(breaker, 0)
    admitted(breaker, 300)
