"""The crew's process: it takes questions at a steady rate until it is stopped."""

import logging
import random
import sys
import threading
import time
import uuid
from dataclasses import dataclass
from typing import Final

import httpx2
import msgspec
import openai

import reknit
from reknit.common.background import Worker
from reknit.demo.research import real_model
from reknit.demo.research.crew import Crew

_log = logging.getLogger("crew")
_RELEASE_SECONDS: Final = 0.25


@dataclass(frozen=True, slots=True, kw_only=True)
class CrewSettings:
    """What the crew's process is told when it starts."""

    service: str
    world_url: str
    rate: float
    model_url: str | None = None
    model: str | None = None


def main(settings: CrewSettings) -> None:
    """Start a run for each question, at the settings' rate."""
    reknit.init(service=settings.service, capture_content=True)  # so that the reviewer can read what it approves
    session = {"X-Gateway-Session": uuid.uuid4().hex}
    services = httpx2.Client(base_url=settings.world_url, headers=session, trust_env=False, timeout=30)
    crew = Crew(_client(settings), services, model=settings.model)
    # Questions are dropped while every slot is taken, so that a slow model or machine builds no backlog.
    slots = threading.Semaphore(2 if settings.model_url else 40)

    def take_question() -> None:
        try:
            crew.research(random.randrange(1000, 9980))
        except Exception as error:
            _log.warning("a question went unanswered: %s", error)
        finally:
            slots.release()

    Worker("releases", crew.pick_up_release, _RELEASE_SECONDS, last_step=False).start()
    due = time.monotonic()
    while True:
        if slots.acquire(blocking=False):
            threading.Thread(target=take_question, daemon=True).start()
        now = time.monotonic()
        due = max(due + 1 / settings.rate, now - 1)  # catch up on at most a second
        time.sleep(max(0, due - now))


def _client(settings: CrewSettings) -> openai.OpenAI:
    if settings.model_url:
        return real_model.client(settings.model_url)
    return openai.OpenAI(
        base_url=f"{settings.world_url}/v1",
        api_key="simulated",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=CrewSettings))
