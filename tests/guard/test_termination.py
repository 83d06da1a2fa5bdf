"""SIGTERM, as a container, a service manager or a pool sends it, and the other ways in which workers end."""

import signal
import subprocess
import sys

import pytest

AGENT = """
import contextlib, os, signal, sys, time, reknit

def work():
    reknit.init(service="support")
    with reknit.run("answer"):
        pass

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
"""
SERVER = """
import fastapi, uvicorn

@contextlib.asynccontextmanager
async def lifespan(app):
    work()
    terminate()
    yield

uvicorn.run(fastapi.FastAPI(lifespan=lifespan), host="127.0.0.1", port=0)
"""
CHAINED = """
work()
before = signal.signal(signal.SIGTERM, lambda *args: callable(before) and before(*args))
terminate()
sys.exit(7)
"""


def run(script):
    return subprocess.run([sys.executable, "-c", AGENT + script], capture_output=True, text=True, timeout=180)


@pytest.mark.parametrize(
    ("script", "code"),
    [
        pytest.param("work(); terminate(); time.sleep(100)", -signal.SIGTERM, id="the default"),
        pytest.param(SERVER, -signal.SIGTERM, id="init inside uvicorn"),
        pytest.param("reknit.init(service='support')" + SERVER, -signal.SIGTERM, id="init before uvicorn"),
        pytest.param("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); work(); terminate()", 7, id="a handler"),
        pytest.param(CHAINED, 7, id="a later handler that calls the one before"),
        pytest.param("work(); os._exit(7)", 7, id="os._exit"),
    ],
)
def test_the_process_says_goodbye_and_ends_as_it_would_have(supervisor, script, code):
    done = run(script)
    assert done.returncode == code, done.stderr
    assert len(supervisor.spans("run")) == sum(pull.leaving for pull in supervisor.pulls) == 1


# Each line that the main thread runs inside `interrupted` is the place of the signal for one forked child.
AT_EVERY_LINE = """
import itertools, ssl
from reknit.guard import lifecycle, state

context = ssl.create_default_context()
ssl.create_default_context = lambda *args, **kwargs: context  # or most of the time goes on certificates

def child(place):
    seen = set()
    def trace(frame, event, argument):
        seen.add((frame.f_code, frame.f_lineno))
        if len(seen) > place:
            sys.settrace(None)
            terminate()
        return trace
    with reknit.run("answer"):
        pass
    state.guard.streams[0] = lambda: state.guard.lock.acquire() and state.guard.lock.release()  # as a stream's end does
    sys.settrace(trace)
    interrupted()
    sys.settrace(None)
    os._exit(0)

reknit.init(service="support")
for place in itertools.count():
    if (status := os.waitstatus_to_exitcode(os.waitpid(os.fork() or child(place), 0)[1])) != -signal.SIGTERM:
        print(place + 1)
        sys.exit(status)
"""
INTERRUPTED = {
    "the flush": "def interrupted(): reknit.shutdown()",
    "the waking of a worker": "def interrupted(): lifecycle.connected[state.guard].poller.sharer.wake()",
    "the guard's lock": "def interrupted():\n  with state.guard.lock:\n    pass",
}


@pytest.mark.parametrize("what", INTERRUPTED)
def test_a_signal_at_any_line_loses_nothing(supervisor, what):
    done = run(INTERRUPTED[what] + AT_EVERY_LINE)
    assert done.returncode == 0, done.stderr
    goodbyes = sum(pull.leaving for pull in supervisor.pulls) - 1  # without the parent's
    assert len(supervisor.spans("run")) == goodbyes == int(done.stdout) > 2


def test_a_worker_ends_though_its_blocked_main_thread_missed_the_signal(supervisor):
    done = run("""
import multiprocessing, threading

def take_the_signal():
    time.sleep(0.3)
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

def worker():
    work()
    threading.Thread(target=take_the_signal).start()
    threading.Event().wait()

reknit.init(service="support")
(child := multiprocessing.get_context("fork").Process(target=worker)).start()
child.join(30)
print(child.exitcode)
child.kill()
""")
    assert (done.stdout, len(supervisor.spans("run"))) == (f"{-signal.SIGTERM}\n", 1)


def test_a_child_that_is_terminated_as_it_is_forked_ends(supervisor):
    done = run("""
work()
for _ in range(20):
    if not (pid := os.fork()):
        time.sleep(20)
        os._exit(0)
    os.kill(pid, signal.SIGTERM)
    assert os.waitpid(pid, 0)[1] == signal.SIGTERM
""")
    assert done.returncode == 0, done.stderr


POOLS = """
import multiprocessing, sys, reknit
from concurrent.futures import ProcessPoolExecutor

def start():
    reknit.init(service="support")

def work(name):
    with reknit.run(name):
        pass

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(1, start) as pool:
        pool.map(work, ["terminated"])
    with ProcessPoolExecutor(1, context, start) as pool:
        pool.submit(work, "joined").result()
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_that_start_the_guard_themselves_report_their_last_run(supervisor, tmp_path, method):
    (script := tmp_path / "pools.py").write_text(POOLS)
    subprocess.run([sys.executable, script, method], check=True, timeout=120)
    assert [span.name for span in supervisor.spans("run")] == ["terminated", "joined"]
