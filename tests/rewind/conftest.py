import secrets
from contextlib import contextmanager

import openai
import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

import reknit
from tests.guard.fakes import Provider, Supervisor
from tests.rewind.graphs import Checkpoints, echo


@contextmanager
def on_sqlite(folder):
    with SqliteSaver.from_conn_string(address := str(folder / "checkpoints.db")) as saver:
        saver.setup()
        yield Checkpoints(saver, address, ("checkpoints", "writes"))


@contextmanager
def on_postgres(server):
    schema = f"test_{secrets.token_hex(6)}"
    address = f"{server}?options=-csearch_path%3D{schema}"
    with psycopg.connect(address, autocommit=True) as admin:
        admin.execute(f"CREATE SCHEMA {schema}")
        try:
            with PostgresSaver.from_conn_string(address) as saver:
                saver.setup()
                yield Checkpoints(saver, address, ("checkpoints", "checkpoint_blobs", "checkpoint_writes"))
        finally:
            admin.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(params=["sqlite", "postgresql"])
def db(request, tmp_path):
    """Each checkpointer in turn, empty."""
    opened = on_sqlite(tmp_path) if request.param == "sqlite" else on_postgres(request.getfixturevalue("postgres"))
    with opened as checkpoints:
        yield checkpoints


@pytest.fixture(autouse=True)
def guard_ends_with_the_test():
    yield
    reknit.shutdown()


@pytest.fixture
def sqlite(tmp_path):
    with on_sqlite(tmp_path) as checkpoints:
        yield checkpoints


@pytest.fixture
def supervisor(monkeypatch):
    """A simulated one, for whatever exports telemetry or asks for it."""
    server = Supervisor()
    monkeypatch.setenv("REKNIT_URL", server.url)
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", "agent-secret")
    yield server
    reknit.shutdown()
    server.close()


@pytest.fixture
def provider():
    server = Provider()
    server.respond = echo
    yield server
    server.close()


@pytest.fixture
def ask(provider):
    """Gives the name of the model that answered."""
    with openai.OpenAI(base_url=provider.url, api_key="none", max_retries=0) as client:

        def ask(content="Hi", model="gpt-4o-mini"):
            messages = [{"role": "user", "content": content}]
            return client.chat.completions.create(model=model, messages=messages).choices[0].message.content

        yield ask
