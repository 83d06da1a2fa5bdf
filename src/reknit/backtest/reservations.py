"""The budget that a recorded run would have needed. It is more than the run used, since each call reserves first."""

from math import ceil
from typing import Final

import msgspec

from reknit.evidence.attributes import amount, count, is_embedding, label
from reknit.evidence.recorded_signs import recorded_cap
from reknit.formats.prices import listed_price
from reknit.guard.limits.budgets import UNCAPPED_OUTPUT
from reknit.guard.model_calls.costs import PROMPT_MARGIN
from reknit.protocol import names
from reknit.protocol.records import Span

_CAPS: Final = {"claude-code": 64_000}  # tokens; it sets a large one on every call, and its logs leave that out


def assumed_cap(service: str) -> int:
    """The output cap of a service's calls, where its telemetry has none."""
    return _CAPS.get(service, UNCAPPED_OUTPUT)


class Reservations(msgspec.Struct, array_like=True, gc=False):
    """What a run's calls would have reserved beyond all that the run used. Add them in the order of their starts."""

    tokens: float = 0
    usd: float = 0.0
    prompt_usd: float = 0.0  # under `limit_runs`, which reserves only prompts
    embeddings: int = 0  # which take no step
    has_assumed_cap: bool = False

    def add(self, call: Span) -> None:
        """Add a model call. What it used takes up some of the room that earlier calls needed."""
        attributes = call.attributes
        sent = count(attributes.get(names.INPUT_TOKENS))
        received = count(attributes.get(names.OUTPUT_TOKENS))
        prompt = ceil(sent * PROMPT_MARGIN)
        cap = max(self._cap(call), received)
        self.tokens = max(max(self.tokens, prompt + cap) - sent - received, 0)
        cost = amount(attributes.get(names.COST)) or 0.0
        input_rate, output_rate = _rates(call, prompt, cost / max(1, sent + received))
        self.usd = max(max(self.usd, prompt * input_rate + cap * output_rate) - cost, 0.0)
        self.prompt_usd = max(max(self.prompt_usd, prompt * input_rate) - cost, 0.0)

    def _cap(self, call: Span) -> int:
        if is_embedding(call):
            self.embeddings += 1
            return 0
        cap = recorded_cap(call.attributes)
        self.has_assumed_cap |= cap is None
        return cap or assumed_cap(call.service)


def _rates(call: Span, prompt: int, paid: float) -> tuple[float, float]:
    """Dollars for a token of the prompt and of the answer: as listed, or else what the call `paid` for each."""
    attributes = call.attributes
    provider = attributes.get(names.PROVIDER)
    model = label(attributes.get(names.REQUEST_MODEL) or attributes.get(names.MODEL))
    price = listed_price(model, provider if isinstance(provider, str) else None)
    if price is None:
        return paid, paid
    is_cached = attributes.get(names.CACHE_READ_TOKENS) or attributes.get(names.CACHE_WRITE_TOKENS)
    return price.rates(prompt, "minutes" if is_cached else None)
