import pytest

from reknit.store.database import Database
from reknit.store.ledger import Ledger


@pytest.fixture
def ledger():
    database = Database("sqlite://")
    yield Ledger(database)
    database.close()
