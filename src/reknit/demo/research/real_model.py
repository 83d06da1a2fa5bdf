"""The model server that `--model-url` names."""

import os

import openai

from reknit.demo.harness.processes import DemoError


def client(url: str) -> openai.OpenAI:
    """An OpenAI client of the server, with OPENAI_API_KEY if that is set."""
    return openai.OpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY") or "none")


def only_model(url: str) -> str:
    """The server's one model. Among several, the choice of what to pay for is the user's, so it raises."""
    try:
        models = [model.id for model in client(url).models.list(timeout=10)]
    except (openai.OpenAIError, AttributeError, TypeError) as error:  # the last two: a reply that is no list
        raise DemoError(f"Could not list the models at {url}: {error} Check the address, or pass --model.") from None
    if len(models) != 1:
        raise DemoError(f"Pass --model. {url} offers: {', '.join(sorted(models)[:20]) or 'nothing'}.")
    return models[0]
