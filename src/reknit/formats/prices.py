"""What a model call costs. An unknown price is None, never zero."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from math import isfinite
from typing import Any

from reknit.formats.usage import CacheLife, Usage


@dataclass(frozen=True, slots=True, kw_only=True)
class Price:
    """What a model costs, in dollars for a million tokens.

    Args:
        input: The price of the prompt's tokens.
        output: The price of the answer's tokens, reasoning included.
        cache_read: The price of tokens read from the provider's cache. By default, that of `input`.
        cache_write: The price of tokens written to it. By default, that of `input`.
        cache_write_1h: The price of tokens cached for an hour. By default, that of `cache_write`.
        input_audio: The price of the prompt's audio tokens. By default, that of `input`.
        output_audio: The price of the answer's audio tokens. By default, that of `output`.
        output_image: The price of the answer's image tokens. By default, that of `output`.
        search: Dollars for one hosted web search.
        file_search: Dollars for one hosted search of files.
        request: Dollars for each call, beside its tokens.
        window: The most tokens that the model takes. No cure switches a longer request to it.
        tiers: Pairs of a size and the price of a prompt over that many tokens, largest first.

    Raises:
        ValueError: If a price for tokens is negative, or not a finite number.

    Example:
        reknit.init(service="support", prices={"our-llama": reknit.Price(input=0.2, output=0.6, window=8192)})
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    input_audio: float | None = None
    output_audio: float | None = None
    output_image: float | None = None
    search: float = 0.0
    file_search: float = 0.0
    request: float = 0.0
    window: int | None = None
    tiers: tuple[tuple[int, "Price"], ...] = ()

    def __post_init__(self) -> None:
        cache = (self.cache_read or 0, self.cache_write or 0, self.cache_write_1h or 0)
        media = (self.input_audio or 0, self.output_audio or 0, self.output_image or 0)
        for rate in (self.input, self.output, *cache, *media, self.search, self.file_search, self.request):
            if not isinstance(rate, int | float) or not isfinite(rate) or rate < 0:
                raise ValueError(f"a price is dollars for a million tokens, zero or more, not {rate!r}")

    def of(self, usage: Usage) -> float:
        """The cost of a call, in dollars."""
        if usage.parts:  # each is a prompt of its own size
            return sum(self.of(part.usage) for part in usage.parts)
        for start, price in self.tiers:
            if usage.input > start:
                return price.of(usage)
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        hour = write if self.cache_write_1h is None else self.cache_write_1h
        fees = self.request + usage.searches * self.search + usage.file_searches * self.file_search
        return (
            max(usage.input - usage.cache_read - usage.cache_write, 0) * self.input
            + usage.cache_read * read
            + (usage.cache_write - usage.cache_write_1h) * write
            + usage.cache_write_1h * hour
            + usage.output * self.output
            + (self._media_premium(usage) if usage.input_audio or usage.output_audio or usage.output_image else 0)
        ) / 1e6 + fees

    def _media_premium(self, usage: Usage) -> float:
        """What a call's audio and images cost beyond as many tokens of text, in millionths of a dollar."""
        kinds = (
            (usage.input_audio, self.input_audio, self.input),
            (usage.output_audio, self.output_audio, self.output),
            (usage.output_image, self.output_image, self.output),
        )
        return sum(tokens * (rate - text_rate) for tokens, rate, text_rate in kinds if rate is not None)

    def rates(
        self, prompt: int, cached_for: CacheLife | None, audio: int = 0, media: Collection[str] = ()
    ) -> tuple[float, float]:
        """The most dollars for one token of a prompt of this size, and for one token of its answer.

        `audio` is how many of the prompt's tokens are sound, and `media` the kinds of output that are asked for.
        """
        for start, price in self.tiers:
            if prompt > start:
                return price.rates(prompt, cached_for, audio, media)
        input = self.input
        if cached_for is not None:
            hour = self.cache_write_1h if cached_for == "hour" else None
            input = max(input, self.cache_write or 0.0, hour or 0.0)
        if audio and self.input_audio is not None:
            input += max(self.input_audio - input, 0.0) * min(audio / prompt, 1.0)
        output = self.output
        if "audio" in media:
            output = max(output, self.output_audio or 0.0)
        if "image" in media:
            output = max(output, self.output_image or 0.0)
        return input / 1e6, output / 1e6


@lru_cache(maxsize=1024)
def listed_price(
    model: str, provider: str | None = None, url: str | None = None, tier: str | None = None
) -> Price | None:
    """A model's price in genai-prices: at the address's owner, else at the named provider, else at its maker.

    `tier` is a class of service, such as "priority" or "fast". One that is not listed has the standard price.
    """
    from genai_prices.data_snapshot import get_snapshot  # late: it takes longer to load than all the guard

    snapshot = get_snapshot()
    places = [place for place in ((None, url), (provider, None)) if any(place)]
    for provider_id, api_url in (*places, (None, None)):
        with suppress(LookupError):
            _, info = snapshot.find_provider_model(model, None, provider_id, api_url)
            listed = info.get_prices(datetime.now(UTC), {"service_tier": tier, "speed": tier} if tier else None)
            if listed.input_mtok is None and listed.output_mtok is None and any(vars(listed).values()):
                return None  # it is billed, but not by the token
            price = _price(listed, info.context_window)
            # These search at every call, and their usage does not say so.
            return replace(price, request=price.search) if model.partition("-search-")[2] else price
    return None


def listed_models() -> set[str]:
    """The name of every model in genai-prices."""
    from genai_prices.data_snapshot import get_snapshot

    return {model.id for provider in get_snapshot().providers for model in provider.models}


def _price(listed: Any, window: int | None, prompt: int = 0) -> Price:
    def rate(key: str) -> float | None:
        value = getattr(listed, key)
        if hasattr(value, "tiers"):
            value = next((tier.price for tier in reversed(value.tiers) if prompt > tier.start), value.base)
        return None if value is None else float(value)

    starts: set[int] = set()
    if not prompt:  # a tier has no tiers of its own
        starts = {tier.start for value in vars(listed).values() for tier in getattr(value, "tiers", ())}
    return Price(
        input=rate("input_mtok") or 0.0,
        output=rate("output_mtok") or 0.0,
        cache_read=rate("cache_read_mtok"),
        cache_write=rate("cache_write_mtok"),
        cache_write_1h=rate("cache_write_1h_mtok"),
        input_audio=rate("input_audio_mtok"),
        output_audio=rate("output_audio_mtok"),
        output_image=rate("output_image_mtok"),
        search=(rate("web_searches_kcount") or 0.0) / 1000,
        file_search=(rate("storage_searches_kcount") or 0.0) / 1000,
        request=(rate("requests_kcount") or 0.0) / 1000,
        window=window,
        tiers=tuple((start, _price(listed, window, start + 1)) for start in sorted(starts, reverse=True)),
    )
