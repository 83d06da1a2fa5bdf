"""The tokens that another instrumentor's span reports, reconciled with the span's own total. No I/O."""

from reknit.evidence.attributes import CACHE_WRITE_1H_TOKENS, DIALECT, REASONING_TOKENS, TOTAL_TOKENS, amount, count
from reknit.formats import Usage
from reknit.protocol import names
from reknit.protocol.records import Attributes


def reconciled_usage(call: Attributes, provider: str | None) -> tuple[Usage | None, bool]:
    """A call's usage, and whether it can be priced, which it cannot if its counts disagree for no known reason.

    Cached tokens are inside the input and reasoning is inside the output, whichever way the emitter counts.
    """
    given_in = amount(call.get(names.INPUT_TOKENS))
    given_out = amount(call.get(names.OUTPUT_TOKENS))
    total = count(call.get(TOTAL_TOKENS))
    if given_in is None and given_out is None:
        return (Usage(total, 0) if total else None), call.get(names.OPERATION) == "embeddings"
    sent = int(given_in or 0)
    received = int(given_out or 0)
    read = count(call.get(names.CACHE_READ_TOKENS))
    written = count(call.get(names.CACHE_WRITE_TOKENS))
    cached = read + written
    reasoning = count(call.get(REASONING_TOKENS))
    beside = total - sent - received if total else 0
    if cached and (cached > sent or beside in (cached, cached + reasoning) or _leaves_cache_out(call, provider)):
        sent += cached
        beside -= cached if beside >= cached else 0
    if reasoning and (reasoning > received or beside == reasoning):
        received += reasoning
        beside -= reasoning if beside >= reasoning else 0
    elif beside == -reasoning and received >= 2 * reasoning:  # it was added to a count that already held it
        received -= reasoning
        beside = 0
    elif beside == -cached and sent < 2 * cached:  # it is the total that leaves the cache out
        beside = 0
    is_priceable = beside == 0 or (beside > 0 and (None in (given_in, given_out) or _is_hosted_input(call, reasoning)))
    if beside > 0 and given_out is not None and (given_in is None or reasoning):
        sent += beside
    elif beside > 0:  # most often reasoning, as the wire formats take it
        received += beside
    hour = min(count(call.get(CACHE_WRITE_1H_TOKENS)), written)
    return Usage(sent, received, read, written, hour), is_priceable


def _leaves_cache_out(call: Attributes, provider: str | None) -> bool:
    """Whether the emitter passes on Anthropic's own count. Vercel's SDK did until it had inputTokenDetails."""
    if "input_tokens" in call and call.get(DIALECT) == "claude_code":
        return bool(call["input_tokens"] == call[names.INPUT_TOKENS])
    is_older_vercel = "ai.usage.cachedInputTokens" in call and "ai.usage.inputTokenDetails.cacheReadTokens" not in call
    return is_older_vercel and provider == "anthropic"


def _is_hosted_input(call: Attributes, reasoning: int) -> bool:
    """OpenInference counts Gemini's thoughts in the output, so all else in the total is what hosted tools read."""
    return reasoning > 0 and call.get(DIALECT) == "openinference" and "gemini" in call[names.MODEL]
