"""Follow a response whose bytes come later, and settle its call when they stop."""

import msgspec

from reknit.formats import Usage, WireFormat
from reknit.formats.streams import StreamReader
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.costs import estimated_usage
from reknit.protocol import names, signs


class ResponseStream:
    """The body of a response that is still to be read, whether it is events or one JSON document.

    Call `awaits_provider` before each read and `feed` after it, then `finish`. No method raises.
    """

    _reading = False

    def __init__(self, call: ModelCall, *, events: bool) -> None:
        format = call.request.format
        self._call = call
        self._reader = format.stream_reader() if events else _DocumentReader(format)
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

    def feed(self, chunk: bytes) -> None:
        """Read the next bytes, with any content encoding undone."""
        try:
            self._reader.feed(chunk)
        except Exception as error:
            self._call.guard.fault("reading a stream", error)
        self._awaits_reader()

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
                call.note_answer(reader.answer)
            elif reader.answer is not None:  # the provider hung up in the middle of it
                call.span.attributes[signs.ANSWER] = signs.CUT_OFF
        except Exception as fault:
            call.guard.fault("reading a stream", fault)
        call.settle(usage or estimated_usage(call.request, reader.output_estimate), reader.model)


class _DocumentReader(StreamReader):
    """Reads a response that is one JSON document."""

    def __init__(self, format: WireFormat) -> None:
        self._format = format
        self._content = bytearray()

    def feed(self, chunk: bytes) -> None:
        self._content += chunk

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
