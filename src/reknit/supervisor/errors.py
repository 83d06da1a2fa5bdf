"""Why the supervisor did not do what it was asked."""


class Refused(Exception):
    """The reason that an action cannot be taken, in words for the person who is told."""


class UnknownTarget(Exception):
    """The operator named something that does not exist."""


class NoLeader(Exception):
    """No replica could act just now."""
