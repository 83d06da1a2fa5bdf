"""Why an OTLP request is refused."""


class Malformed(ValueError):
    """The request cannot be read, and sending it again will not help."""


class TooLarge(Malformed):
    """The request is past a stated limit of size."""
