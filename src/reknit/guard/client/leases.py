"""Pull leases from the supervisor."""

from typing import Final

import msgspec

from reknit.common.background import Unreachable
from reknit.guard.client.connection import Connection
from reknit.protocol.leases import Pull, PullReply

_LONGEST_HOLD: Final = 10.0  # seconds for which the supervisor may keep a pull waiting


def pull_leases(connection: Connection, pull: Pull) -> PullReply:
    timeout = 5 + (_LONGEST_HOLD if pull.wait else 0)
    reply = connection.post("/api/v1/leases/pull", msgspec.json.encode(pull), "application/json", timeout=timeout)
    if reply is None:
        raise Unreachable("the supervisor refused the pull")
    return msgspec.json.decode(reply, type=PullReply)
