"""Follow a response whose bytes come later, and settle its call when they stop."""

from copy import copy

import msgspec

from reknit.formats import Usage, WireFormat
from reknit.formats.streams import StreamReader
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.costs import estimated_usage
from reknit.protocol import names, signs


class ResponseStream:
    """The body of a response that is still to be read, whether it is events or one JSON document.

    Call `awaits_provider` before each read and `feed` after it, and `end` after the last. Hand the caller what those
    two give. If the reading stops early, call `finish`. Only `end` raises.
    """

    _reading = False

    def __init__(self, call: ModelCall, *, events: bool) -> None:
        self._call = call
        self._reader = reader_for(call.request.format, events=events)
        is_changed = call.request.cap is not None or call.request.asks_for_usage
        self._relay = _Relay(self._reader, hides_usage=call.request.asks_for_usage) if is_changed else None
        self._awaits_reader()
        call.span.deactivate()
        call.guard.streams[self] = self.abandon

    def awaits_provider(self) -> None:
        """Say that a read has begun, so that calls which wait for this one's reservation go on waiting."""
        self._reading = True
        if self._call.reservation is not None:
            self._call.reservation.awaits_provider(self._call.guard.clock())

    def _awaits_reader(self) -> None:
        self._reading = False
        if self._call.reservation is not None:
            self._call.reservation.awaits_reader(self._call.guard.clock())

    def feed(self, chunk: bytes) -> bytes:
        """Read the next bytes, with any content encoding undone, and give those that the caller may have now."""
        relay = self._relay
        try:
            if relay is None:
                self._reader.feed(chunk)
            else:
                relay.feed(chunk)
        except Exception as error:
            self._call.guard.fault("reading a stream", error)
        self._awaits_reader()
        if relay is None:
            if self._reader.error:  # the client is about to raise it, and may never read or close the rest
                self.finish()
            return chunk
        if not (self._reader.over or self._reader.error):
            return relay.take(held=False)
        self.finish(whole=True)
        return relay.take(held=self._call.cut is None)

    def is_cut(self) -> bool:
        """Whether the answer was cut short by a budget's cap, so that `end` is due without another read."""
        return self._call.cut is not None

    def end(self) -> bytes:
        """Settle a response that was read to its end, and give the bytes that were held back.

        Raises BudgetExceeded in their place if a budget's cap has cut the answer short.
        """
        if self._relay is not None:
            try:
                self._relay.close()
            except Exception as error:
                self._call.guard.fault("reading a stream", error)
        self.finish(whole=True)
        if self._call.cut is not None:
            raise copy(self._call.cut)
        return b"" if self._relay is None else self._relay.take(held=True)

    def abandon(self) -> None:
        """Finish a stream that was closed, unless a read is under way: that may yet bring the last bytes."""
        if not self._reading:
            self.finish()

    def finish(self, error: BaseException | None = None, *, whole: bool = False) -> None:
        """Settle the call, once. `error` is what broke off the reading, and `whole` says that it reached the end."""
        call = self._call
        reader = self._reader
        if call.guard.streams.pop(self, None) is None:
            return
        usage = None
        try:
            usage = reader.close()
            if reader.error:
                call.note_error_in_response(reader.error)
            elif isinstance(error, Exception):
                call.note_error(error)
            elif not (whole or reader.complete):
                call.span.attributes[names.BLAMELESS] = "cancelled"
                was_waiting = self._reading and not isinstance(error, GeneratorExit)
                call.span.attributes[signs.ENDING] = signs.CANCELLED if was_waiting else signs.ABANDONED
            elif reader.complete:
                call.note_answer(reader.answer, usage)
            elif reader.answer is not None:  # the provider hung up in the middle of it
                call.span.attributes[signs.ANSWER] = signs.CUT_OFF
        except Exception as fault:
            call.guard.fault("reading a stream", fault)
        was_refused = reader.error and not reader.output_estimate
        if usage is None and not was_refused:
            usage = estimated_usage(call.request, reader.output_estimate)
        call.settle(usage, reader.model)


def reader_for(format: WireFormat, *, events: bool) -> StreamReader:
    """A reader for a response that is events, or else one JSON document."""
    return format.stream_reader() if events else _DocumentReader(format)


class _Relay:
    """Passes on the events of a stream whose request a budget changed.

    It holds back the answer's end until the usage has come. A caller that stops reading there has then been charged
    exactly, and never sees the end of an answer that was cut short.
    """

    def __init__(self, reader: StreamReader, *, hides_usage: bool) -> None:
        self._reader = reader
        self._hides_usage = hides_usage
        self._unread = bytearray()
        self._ready = bytearray()
        self._held = bytearray()

    def feed(self, chunk: bytes) -> None:
        searched = len(self._unread)
        self._unread += chunk
        while (end := self._reader.event_end(self._unread, searched)) is not None:
            searched = 0
            self._pass_on(end)

    def close(self) -> None:
        self._pass_on(len(self._unread))

    def take(self, *, held: bool) -> bytes:
        content = bytes(self._ready + self._held if held else self._ready)
        self._ready.clear()
        if held:
            self._held.clear()
        return content

    def _pass_on(self, end: int) -> None:
        reader = self._reader
        event = bytes(self._unread[:end])
        del self._unread[:end]
        written = reader.output_estimate
        was_complete = reader.complete
        try:
            reader.feed(event)
            if self._hides_usage:
                event = reader.without_usage(event)
        finally:  # a fault of ours loses no event
            self._held += event
            another_choice_goes_on = was_complete and reader.output_estimate > written
            if not reader.complete or another_choice_goes_on:
                self._ready += self._held
                self._held.clear()


class _DocumentReader(StreamReader):
    """Reads a response that is one JSON document."""

    def __init__(self, format: WireFormat) -> None:
        self._format = format
        self._content = bytearray()

    def feed(self, chunk: bytes) -> None:
        self._content += chunk

    def event_end(self, content: bytearray, start: int) -> int | None:
        return None  # so a relay holds all of it

    def close(self) -> Usage | None:
        try:
            document = msgspec.json.decode(self._content)
        except msgspec.DecodeError:  # it was cut short
            return None
        response = self._format.read_response(document)
        self.answer = self._format.read_answer(document)
        self.model = response.model
        self.error = response.error
        self.complete = True
        self.output_estimate = self._format.tokens_in(response.answer)
        return response.usage
