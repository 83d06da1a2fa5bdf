"""Keep a block open for the life of a generator, but current only while the generator's own code runs."""

from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Protocol


class SuspendableBlock(Protocol):
    """A context manager that can stay open while other code runs."""

    def __enter__(self) -> object: ...
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...
    async def __aenter__(self) -> object: ...
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...
    def suspend(self) -> None:
        """Stop being current, without closing."""

    def resume(self) -> None:
        """Become current again."""


def bracket_generator(make: Callable[[], SuspendableBlock], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a generator function, so that each generator runs inside a new block from `make`."""

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        block = make()
        with block:
            inner = function(*args, **kwargs)
            advance = inner.send
            given = None
            while True:
                try:
                    item = advance(given)
                except StopIteration as end:
                    return end.value
                block.suspend()
                try:
                    advance = inner.send
                    given = yield item
                except BaseException as error:
                    advance = inner.throw
                    given = error
                block.resume()

    return generate


def bracket_async_generator(make: Callable[[], SuspendableBlock], function: Callable[..., Any]) -> Callable[..., Any]:
    """`bracket_generator`, for an async generator function."""

    async def generate(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        block = make()
        async with block:
            inner = function(*args, **kwargs)
            advance = inner.asend
            given = None
            while True:
                try:
                    item = await advance(given)
                except StopAsyncIteration:
                    return
                block.suspend()
                try:
                    advance = inner.asend
                    given = yield item
                except BaseException as error:
                    advance = inner.athrow
                    given = error
                block.resume()

    return generate
