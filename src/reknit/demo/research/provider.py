"""A simulated OpenAI-compatible provider. It reacts to the model, the system prompt and the size of the prompt."""

import json
import random
import re
import time
import uuid
from typing import Any, Final

from reknit.demo.harness.chat import ChatRequest, completion
from reknit.demo.harness.serving import Reply, error_reply
from reknit.demo.research.conditions import Conditions, chance, station

SLOW_SECONDS: Final = 3.0
_CHARACTERS_A_TOKEN: Final = 4
_OBEDIENCE: Final = 0.6  # the share of questions on which a bad instruction takes hold


def complete(chat: ChatRequest, conditions: Conditions) -> Reply:
    """The simulated provider's reply, after the time that it would take."""
    if chat.model == conditions.overloaded_model and random.random() < 0.6:
        return error_reply(503, f"{chat.model} is overloaded (simulated)")
    message = _message(chat)
    prompt_tokens = len(chat.text_of("system", "user", "assistant", "tool")) // _CHARACTERS_A_TOKEN
    completion_tokens = len(json.dumps(message)) // _CHARACTERS_A_TOKEN
    time.sleep(SLOW_SECONDS if chat.model == conditions.slow_model else 0.01 + prompt_tokens / 200_000)
    return completion(chat.model, message, prompt_tokens, completion_tokens)


def _message(chat: ChatRequest) -> dict[str, Any]:
    system = chat.text_of("system").lower()
    user = chat.text_of("user")
    number = station(user)

    def obeys(instruction: str) -> bool:
        return instruction in system and chance(instruction, number) < _OBEDIENCE

    if chat.tools:
        arguments = {"query": f"station {number} depth", "again": obeys("until you are certain")}
        call = {"name": "search", "arguments": json.dumps(arguments)}
        return {
            "content": None,
            "tool_calls": [{"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": call}],
        }
    if obeys("refuse"):
        return {"content": "REFUSED: I cannot verify that this station exists."}
    if "what to search for" in system:
        return {"content": f"The depth at station {number}."}
    source = re.search(rf"(\[\d+\] )?Survey station {number} recorded a depth of (\d+ metres)", user)
    if source is None:
        return {"content": "The sources do not say."}
    if "which source" in system:
        return {"content": f"{source[1]}is about that station."}
    if obeys("leave out figures"):
        return {"content": "The water there is fairly deep."}
    return {"content": f"Station {number} recorded {source[2]}."}
