"""The manual's table of stacks is true, and has them all."""

import anthropic
import groq
import openai
import pytest

from reknit.integrations import auto
from tests.frameworks import stacks
from tests.frameworks.drivers import DRIVERS, QUESTION
from tests.frameworks.separate import drivers as separate


def search(query: str) -> str:
    """Search the manual."""
    return "Nothing."


# For each row, by its first patch: how its stack asks the model at a URL.
ASK = {
    "openai": lambda url: openai.OpenAI().chat.completions.create(model="gpt-4o", **QUESTION),
    "anthropic": lambda url: anthropic.Anthropic().messages.create(model="claude", max_tokens=100, **QUESTION),
    "groq": lambda url: groq.Groq(base_url=url, api_key="none").chat.completions.create(model="llama", **QUESTION),
    "langchain": lambda url: DRIVERS["langchain"](search).run(),
    "openai-agents": lambda url: DRIVERS["agents-sdk"](search).run(),
    "pydantic-ai": lambda url: DRIVERS["pydantic-ai"](search).run(),
}
CHECKED_WITH_THEIR_CLIENT = {"google-genai", "bedrock", "litellm"}


@pytest.mark.parametrize("patch", ASK)
def test_a_row_is_true(guarded, model, patch):
    stacks.assert_row_is_true(patch, lambda: ASK[patch](model.url), guarded, model)


def test_every_library_has_a_row_and_every_row_is_checked():
    listed = {patch for row in stacks.rows().values() for patch in stacks.patches_in(row)}
    assert listed == {name for name, patch in auto.patches().items() if any(one.tested for one in patch.targets)}
    assert stacks.rows().keys() == ASK.keys() | separate.DRIVERS.keys() | CHECKED_WITH_THEIR_CLIENT
