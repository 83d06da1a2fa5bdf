"""How forks are marked, in checkpoints and in telemetry."""

from typing import Final

# In the metadata of a fork's checkpoints: on all of them, and on those at which it began.
FORK_OF: Final = "reknit_fork_of"
FORKED_AT: Final = "reknit_forked_at"

FORK_BEFORE: Final = "reknit.fork.before"  # on a fork's spans
FORKS_SERVICE: Final = "reknit-rewind"  # a fork's, when telemetry does not know the run's own
