"""SIGTERM, as a container or a service manager sends it."""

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


@pytest.mark.parametrize(
    ("script", "code"),
    [
        pytest.param("work(); terminate(); time.sleep(100)", -signal.SIGTERM, id="the default"),
        pytest.param(SERVER, -signal.SIGTERM, id="init inside uvicorn"),
        pytest.param("reknit.init(service='support')" + SERVER, -signal.SIGTERM, id="init before uvicorn"),
        pytest.param("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)); work(); terminate()", 7, id="a handler"),
        pytest.param(CHAINED, 7, id="a later handler that calls the one before"),
    ],
)
def test_the_process_says_goodbye_and_ends_as_it_would_have(supervisor, script, code):
    done = subprocess.run([sys.executable, "-c", AGENT + script], capture_output=True, text=True, timeout=120)
    assert done.returncode == code, done.stderr
    assert len(supervisor.spans("run")) == sum(pull.leaving for pull in supervisor.pulls) == 1


def test_a_signal_in_the_middle_of_the_flush_loses_nothing(supervisor):
    script = """
import os, signal, reknit
from reknit.guard import judge

def interrupted(finish=judge.finish):
    judge.finish = finish
    os.kill(os.getpid(), signal.SIGTERM)

reknit.init(service="support")
judge.finish = interrupted
with reknit.run("answer"):
    pass
reknit.shutdown()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGTERM
    assert len(supervisor.spans("run")) == 1
