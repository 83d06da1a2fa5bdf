"""The console's conversations with the chat, so that each has an address on every replica."""

from dataclasses import dataclass
from typing import Final, NamedTuple

import msgspec
from sqlalchemy import delete, select

from reknit.common.time import Time
from reknit.store.bulk import insert_rows, merging
from reknit.store.database import Database, as_text
from reknit.store.tables.conversations import conversations

MOST_CONVERSATIONS: Final = 200
MOST_TURNS: Final = 100  # of one conversation
_NEWEST: Final = conversations.c.asked_at.desc()


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredTurn:
    """A question with its answer."""

    at: Time
    by: str
    question: str
    answer: msgspec.Raw  # as the API gives it


class ConversationTitle(NamedTuple):
    """A conversation as a list shows it."""

    id: str
    asked_at: float
    title: str


class ConversationStore:
    """The latest conversations."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def turns(self, id: str) -> list[StoredTurn]:
        """A conversation's turns, oldest first. It has none if it is not kept."""
        with self._database.read() as db:
            return _decoded(db.scalar(select(conversations.c.record).where(conversations.c.id == id)))

    def add(self, id: str, turn: StoredTurn) -> None:
        """Add a turn to a conversation, or begin one with it."""
        with self._database.write() as db:
            earlier = _decoded(db.scalar(select(conversations.c.record).where(conversations.c.id == id)))
            turns = [*earlier, turn][-MOST_TURNS:]
            title = "".join(filter(str.isprintable, " ".join(turns[0].question.split())))[:120]
            insert_rows(db, conversations, [(id, turn.at, title, as_text(turns))], merging(conversations))
            oldest = select(conversations.c.id).order_by(_NEWEST).offset(MOST_CONVERSATIONS)
            db.execute(delete(conversations).where(conversations.c.id.in_(oldest)))

    def latest(self, limit: int) -> list[ConversationTitle]:
        """The conversations that were last added to."""
        query = select(conversations.c.id, conversations.c.asked_at, conversations.c.title).order_by(_NEWEST)
        with self._database.read() as db:
            return [ConversationTitle(*row) for row in db.execute(query.limit(limit))]


def _decoded(record: str | None) -> list[StoredTurn]:
    return msgspec.json.decode(record, type=list[StoredTurn]) if record else []
