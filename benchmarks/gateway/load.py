"""A client that costs almost nothing, and that counts only whole answers."""

import asyncio
import itertools
import json
import time
from statistics import median

import httptools

from benchmarks.gateway.provider import CALL

_serial = itertools.count()


class WrongAnswer(Exception):
    pass


def prompt(size, **options):
    """A function that gives a body of about this size. No two open with the same words."""
    body = {"model": "MODEL", **options, "messages": [{"role": "user", "content": "SERIAL " + "word " * (size // 5)}]}
    return _filled(body)


def conversation(turns, size):
    """Functions that give the last two requests of a conversation with so many turns of tool calls."""
    messages = [{"role": "user", "content": "SERIAL"}]
    for turn in range(turns - 1, 0, -1):
        function = {"name": "search", "arguments": json.dumps({"page": turn - 1})}
        call = {**CALL, "id": f"{CALL['id']}{turn - 1 or ''}", "function": function}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "word " * ((size // turns - 240) // 5)}
        messages += [{"role": "assistant", "content": None, "tool_calls": [call]}, result]
    before = {"model": "MODEL", "user": "call-a-tool", "messages": messages[:-2]}
    return _filled(before), _filled({"model": "MODEL", "messages": messages})


def _filled(body):
    template = json.dumps(body, separators=(",", ":")).encode()
    return lambda model, serial: template.replace(b"MODEL", model.encode(), 1).replace(b"SERIAL", b"%d" % serial, 1)


class _Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.parser = httptools.HttpResponseParser(self)
        self.ended = None

    def data_received(self, data):
        self.parser.feed_data(data)

    def connection_lost(self, error):
        if self.ended is not None and not self.ended.done():
            self.ended.set_result(False)

    def on_body(self, part):
        self.parts.append(part)

    def on_message_complete(self):
        self.ended.set_result(self.parser.get_status_code() == 200)

    def send(self, target, body):
        headers = "".join(f"{name}: {value}\r\n" for name, value in target.headers.items())
        head = f"POST {target.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n{headers}"
        self.parts = []
        self.ended = asyncio.get_running_loop().create_future()
        self.transport.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    async def ask(self, target, body):
        self.send(target, body)
        is_whole = await self.ended
        answer = b"".join(self.parts)
        if not (is_whole and (answer.count(b"word") == 50 or b"search" in answer)):
            raise WrongAnswer(answer[:300])


async def _connect(target):
    return (await asyncio.get_running_loop().create_connection(_Connection, "127.0.0.1", target.port))[1]


async def saturate(target, body, seconds, connections=32):
    """How many answers came, and in how many seconds."""
    began = time.perf_counter()

    async def ask_on():
        connection = await _connect(target)
        answers = 0
        try:
            while time.perf_counter() < began + seconds:
                await connection.ask(target, body(target.model, next(_serial)))
                answers += 1
        finally:
            connection.transport.close()
        return answers

    return sum(await asyncio.gather(*(ask_on() for _ in range(connections)))), time.perf_counter() - began


async def median_seconds(targets, bodies, calls):
    """By target, the median time of the last of these requests, sent one at a time. The targets take turns."""
    connections = [await _connect(target) for target in targets]
    times = [[] for _ in targets]
    for _ in range(calls):
        for target, connection, taken in zip(targets, connections, times, strict=True):
            serial = next(_serial)
            for body in bodies:
                content = body(target.model, serial)
                began = time.perf_counter()
                await connection.ask(target, content)
            taken.append(time.perf_counter() - began)
    for connection in connections:
        connection.transport.close()
    return [median(taken) for taken in times]


async def with_open_streams(target, count, measure):
    """What `measure` gives while so many streams are open, each with a few chunks behind it."""
    body = prompt(2000, stream=True, user="stay-open")
    connections = [await _connect(target) for _ in range(count)]
    for connection in connections:
        connection.send(target, body(target.model, next(_serial)))
    while not all(len(connection.parts) >= 3 for connection in connections):
        if any(connection.ended.done() for connection in connections):
            raise WrongAnswer("a stream ended")
        await asyncio.sleep(0.2)
    measured = measure()
    for connection in connections:
        connection.transport.close()
    return measured
