"""One procedure under both drivers, and waiting for a coroutine from sync code."""

import asyncio
import threading

import pytest

from reknit.common.coroutines import LoopThread, in_thread, run_steps, run_steps_async, wait_for


def procedure():
    total = yield lambda: 2
    try:
        yield lambda: 1 / 0
    except ZeroDivisionError:
        total += yield lambda: 3
    return total


async def running_loop():
    return asyncio.get_running_loop()


def test_both_drivers_pass_back_results_and_exceptions():
    assert run_steps(procedure()) == asyncio.run(run_steps_async(procedure())) == 5


def test_a_cancelled_procedure_cleans_up_while_its_step_still_blocks():
    released = threading.Event()

    def blocked():
        try:
            yield lambda: released.wait(30)
        finally:
            released.set()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(run_steps_async(blocked()), 0.05))
    assert released.is_set()


def test_a_coroutine_runs_on_the_callers_loop_only_if_that_is_free():
    async def main():
        own = asyncio.get_running_loop()
        assert await in_thread(lambda: wait_for(running_loop())) is own
        assert wait_for(running_loop()) is not own

    asyncio.run(main())


def test_a_loop_thread_keeps_one_loop_and_cancels_what_is_left():
    thread = LoopThread("test")
    left = thread.submit(asyncio.Event().wait())
    loop = thread.result(running_loop())
    assert thread.result(running_loop()) is loop
    thread.close()
    assert left.cancelled()
    assert loop.is_closed()
