"""The periodic worker and the backoff."""

import math
import queue
import random
import threading

from reknit.common.background import Backoff, Worker


def test_pauses_double_up_to_the_longest_and_differ():
    backoff = Backoff(1.0, 60.0)
    for failures, full in ((1, 1), (2, 2), (3, 4), (7, 60), (10**6, 60)):
        pauses = {backoff.pause(failures) for _ in range(20)}
        assert len(pauses) > 1
        assert all(0.75 * full <= pause <= full for pause in pauses)


def test_jitter_leaves_the_hosts_random_numbers_alone():
    before = random.getstate()
    Backoff(1.0, 2.0).pause(1)
    assert random.getstate() == before


def test_a_worker_steps_at_its_start_when_woken_and_once_more_if_asked_to():
    for last_step in (True, False):
        steps = queue.Queue()
        worker = Worker("test", lambda steps=steps: steps.put(1), math.inf, last_step=last_step)
        worker.start()
        steps.get(timeout=5)
        worker.wake()
        steps.get(timeout=5)
        worker.stop()
        worker.join(5)
        assert steps.qsize() == last_step


def test_a_failing_step_is_tried_again_and_reported_ever_more_rarely():
    tries, reported, recovered = [], [], threading.Event()

    def step():
        tries.append(worker.failing)
        if len(tries) <= 9:
            raise ValueError(len(tries))
        recovered.set()

    worker = Worker("test", step, math.inf, backoff=Backoff(1e-4, 1e-3), last_step=False, on_failure=reported.append)
    worker.start()
    assert recovered.wait(5)
    worker.stop()
    worker.join(5)
    assert [error.args[0] for error in reported] == [1, 2, 4, 8]
    assert tries == [False] + [True] * 9
    assert worker.error is None


def test_a_step_may_ask_for_the_next_at_once():
    pauses, done = [None, 0.0, 0.0], threading.Event()

    def step():
        if len(pauses) == 1:
            done.set()
        return pauses.pop()

    worker = Worker("test", step, math.inf, last_step=False)
    worker.start()
    assert done.wait(5)
    worker.stop()
