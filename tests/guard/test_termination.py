"""SIGTERM, as a container, a service manager or a pool sends it, and the other ways in which workers end."""

import signal
import subprocess
import sys

import pytest

AGENT = """
import os, signal, sys, time, reknit

def work():
    reknit.init(service="support")
    with reknit.run("answer"):
        pass

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
"""


def run(script):
    return subprocess.run([sys.executable, "-c", AGENT + script], capture_output=True, text=True, timeout=180)


def test_signals_and_exits_are_left_as_they_were(supervisor):
    done = run("""
import multiprocessing, sqlite3

def handling():
    return [*map(signal.getsignal, signal.valid_signals()), os._exit, signal.raise_signal]

def busy_in_c(started):
    database = sqlite3.connect(":memory:")
    database.create_function("started", 0, started.set)
    database.execute("with recursive n(i) as (select started() union all select 1 from n) select count(*) from n")

before = handling()
work()
assert handling() == before
fork = multiprocessing.get_context("fork")
(child := fork.Process(target=busy_in_c, args=(started := fork.Event(),))).start()
started.wait()
time.sleep(0.05)
child.terminate()
child.join(30)
print(child.exitcode, flush=True)
child.kill()
reknit.flush(30)
terminate()
""")
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, f"{-signal.SIGTERM}\n"), done.stderr
    assert len(supervisor.spans("run")) == 1


def test_a_handler_that_exits_sends_everything(supervisor):
    done = run("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); work(); terminate()")
    assert done.returncode == 7, done.stderr
    assert len(supervisor.spans("run")) == sum(pull.leaving for pull in supervisor.pulls) == 1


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
        pool.map(work, ["closed"])
        pool.close()
        pool.join()
    with ProcessPoolExecutor(1, context, start) as pool:
        pool.submit(work, "joined").result()
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_that_start_the_guard_themselves_report_their_last_run(supervisor, tmp_path, method):
    (script := tmp_path / "pools.py").write_text(POOLS)
    subprocess.run([sys.executable, script, method], check=True, timeout=120)
    assert [span.name for span in supervisor.spans("run")] == ["closed", "joined"]
