"""Compare the guard's token counts with the providers' own, on recorded exchanges with Gemini and Bedrock.

    python -m benchmarks.recorded_counts FOLDER...

The folders hold VCR cassettes, such as those in the tests of pydantic-ai and OpenLLMetry. The providers' counts are
read apart from the guard's code: by botocore, by genai-prices, and from Bedrock's headers.
"""

import gzip
import json
import sys
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import yaml
from botocore.eventstream import EventStreamBuffer
from genai_prices import extract_usage

from reknit.formats import Usage, WireFormat, WireRequest, format_for
from reknit.formats.invoke import with_counts

PIECE_BYTES = 97  # a stream is fed in pieces that cut across its events
Counts = tuple[int, int, int]  # input, output, and input that was read from the cache


class Exchange(NamedTuple):
    format: WireFormat
    request: WireRequest
    headers: dict[str, str]
    content: bytes


def content_of(message: dict[str, Any]) -> bytes:
    if "parsed_body" in message:
        return json.dumps(message["parsed_body"], default=str).encode()
    body = message.get("body") or message.get("content") or b""
    body = body["string"] if isinstance(body, dict) else body
    if isinstance(body, str):
        return body.encode()
    return gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body


def exchanges(cassette: Path) -> Iterator[Exchange]:
    """Its successful calls in the formats of Gemini, Bedrock and embeddings."""
    for recorded in yaml.load(cassette.read_bytes(), yaml.CSafeLoader).get("interactions", ()):
        if "request" not in recorded or recorded["response"].get("status", {}).get("code") != 200:
            continue
        path = urlsplit(recorded["request"]["uri"]).path
        format = format_for(path)
        if format is None or not format.name.startswith(("gemini", "converse", "invoke", "embeddings")):
            continue
        request = WireRequest(path, {})
        with suppress(ValueError):  # scrubbing has broken a few
            request = WireRequest(path, json.loads(content_of(recorded["request"])))
        headers = {name.lower(): values[0] for name, values in recorded["response"]["headers"].items()}
        yield Exchange(format.dialect(request), request, headers, content_of(recorded["response"]))


def is_stream(exchange: Exchange) -> bool:
    return exchange.format.asks_for_stream(exchange.request) and not exchange.content.startswith(b"[")


def guards_usage(exchange: Exchange) -> Usage | None:
    if not is_stream(exchange):
        return exchange.format.read_response(with_counts(json.loads(exchange.content), exchange.headers)).usage
    reader = exchange.format.stream_reader()
    for start in range(0, len(exchange.content), PIECE_BYTES):
        reader.feed(exchange.content[start : start + PIECE_BYTES])
    return reader.close()


def last_document(exchange: Exchange) -> dict[str, Any]:
    if not is_stream(exchange):
        document = json.loads(exchange.content)
        return document[-1] if isinstance(document, list) else document
    if exchange.format.name == "gemini":
        return json.loads(exchange.content.strip().rpartition(b"\ndata: ")[2].removeprefix(b"data: "))
    messages = EventStreamBuffer()
    messages.add_data(exchange.content)
    last = json.loads(list(messages)[-1].payload)
    return json.loads(b64decode(last["bytes"])) if "bytes" in last else last


def providers_counts(exchange: Exchange) -> Counts | None:
    """None if the provider gave none."""
    name = exchange.format.name
    document = last_document(exchange)
    if name.startswith("invoke"):
        return bedrocks_counts(document, exchange.headers)
    if name == "embeddings":
        return (document["usage"]["total_tokens"], 0, 0) if "usage" in document else None
    if "predictions" in document:
        return sum(one["embeddings"]["statistics"]["token_count"] for one in document["predictions"]), 0, 0
    if name != "converse" and "promptTokenCount" not in document.get("usageMetadata", {}):
        return None
    counts = {key: document[key] for key in ("usage", "usageMetadata") if key in document}
    usage = extract_usage(counts, provider_id="aws" if name == "converse" else "google").usage
    return usage.input_tokens or 0, usage.output_tokens or 0, usage.cache_read_tokens or 0


def bedrocks_counts(document: dict[str, Any], headers: dict[str, str]) -> Counts | None:
    metrics = document.get("amazon-bedrock-invocationMetrics", {})
    input, output, read, written = (
        int(headers.get(f"x-amzn-bedrock-{header}-token-count") or metrics.get(f"{key}TokenCount") or 0)
        for header, key in (
            ("input", "input"),
            ("output", "output"),
            ("cache-read-input", "cacheReadInput"),
            ("cache-write-input", "cacheWriteInput"),
        )
    )
    return (input + read + written, output, read) if input else None


def main(folders: list[str]) -> int:
    tallies: dict[str, Counter[str]] = {}
    for cassette in sorted(path for folder in folders for path in Path(folder).rglob("*.yaml")):
        found: list[Exchange] = []
        with suppress(yaml.YAMLError, AttributeError):  # it is no cassette
            found = list(exchanges(cassette))
        for exchange in found:
            tally = tallies.setdefault(exchange.format.name, Counter())
            expected = providers_counts(exchange)
            usage = guards_usage(exchange)
            if expected is None:
                tally["with no count"] += 1
            elif usage and not usage.estimated and (usage.input, usage.output, usage.cache_read) == expected:
                tally["equal"] += 1
                tally["of those, streamed"] += is_stream(exchange)
            else:
                tally["different"] += 1
                print(f"{cassette.name}: {usage} against {expected}")
    for name, tally in sorted(tallies.items()):
        print(f"{name:20}", dict(tally))
    return int(not tallies or any(tally["different"] for tally in tallies.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
