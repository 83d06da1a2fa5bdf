"""The sources that the contract is run against. One joins with an entry in SOURCES.

An entry is a context manager that takes pytest's `request` and gives an object with:

- `evidence`: the `Evidence` under test, holding nothing;
- `send(spans, logs, metrics_of)`: deliver over OTLP, and return once it can be queried;
- `now()`: the time by the source's clock, and `wait(seconds)`: let it pass;
- `failing()`: a context in which the source cannot answer.
"""

import secrets
from contextlib import closing, contextmanager, nullcontext

from sqlalchemy import create_engine, make_url

from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.otlp import decoding
from reknit.store.database import Database
from testkit.signoz import sources as signoz
from testkit.simulated.memory import MemorySource
from testkit.telemetry import START, logs_request, metrics_request, traces_request


class Embedded:
    def __init__(self, database, url):
        self.database, self.url = database, url
        self._now = START + 100
        self.evidence = EmbeddedEvidence(database, self.now)

    def now(self):
        return self._now

    def wait(self, seconds):
        self._now += seconds

    def send(self, spans=(), logs=(), metrics_of=None):
        self.evidence.add(decoding.decode_traces(traces_request(spans).SerializeToString(), "protobuf").records)
        self.evidence.add(logs=decoding.decode_logs(logs_request(logs).SerializeToString(), "protobuf").records)
        if metrics_of:
            body = metrics_request(metrics_of).SerializeToString()
            self.evidence.add(metrics=decoding.decode_metrics(body, "protobuf").records)

    @contextmanager
    def failing(self):
        self._rename("{}", "{}_away")
        yield
        self._rename("{}_away", "{}")

    def _rename(self, old, new):
        with self.database.write() as connection:
            for table in ("spans", "runs", "shapes", "signals"):
                connection.exec_driver_sql(f"ALTER TABLE {old.format(table)} RENAME TO {new.format(table)}")


class Memory(Embedded):
    def __init__(self):
        self._now = START + 100
        self.evidence = MemorySource()

    def send(self, spans=(), logs=()):
        for record in (*spans, *logs):
            self.evidence.add(record, self._now)

    @contextmanager
    def failing(self):
        self.evidence.down = True
        yield
        self.evidence.down = False


@contextmanager
def embedded(request=None, url="sqlite://"):
    with closing(Database(url)) as database:
        yield Embedded(database, url)


@contextmanager
def on_postgres(request):
    server = make_url(request.getfixturevalue("postgres")).set(drivername="postgresql+psycopg")
    schema, admin = f"test_{secrets.token_hex(6)}", create_engine(server, isolation_level="AUTOCOMMIT")
    url = server.update_query_dict({"options": f"-csearch_path={schema}"})
    with admin.connect() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
        try:
            with embedded(url=url.render_as_string(hide_password=False)) as source:
                yield source
        finally:
            connection.exec_driver_sql(f"DROP SCHEMA {schema} CASCADE")
    admin.dispose()


STORES = {"sqlite": embedded, "postgresql": on_postgres}
SOURCES = {**STORES, "signoz": signoz.simulated} | ({"live": signoz.live} if signoz.IS_LIVE else {})
FEEDS = {**SOURCES, "memory": lambda request: nullcontext(Memory())}  # the simulations' source has only a feed
