"""What the supervisor says of itself in SigNoz, and how its alert rules are recognised when they fire."""

import re
from hashlib import blake2b
from typing import Final

HEARTBEAT: Final = "reknit.heartbeat"  # a span
SUPERVISOR_NAME: Final = "reknit.supervisor"  # on it: which supervisor, where several share a SigNoz

# Gauges
OPEN_INCIDENTS: Final = "reknit.incidents.open"
CURES_IN_FORCE: Final = "reknit.cures.in_force"
AGENTS: Final = "reknit.agents.connected"
BEHIND: Final = "reknit.evidence.behind"  # seconds
RUNS_VISIBLE: Final = "reknit.runs.visible"  # of the runs that guards began, the per cent that SigNoz shows

# Labels
FAILURE_LABEL: Final = "failure_mode"
OWNER_LABEL: Final = "managed_by"


def slug(name: str) -> str:
    """A name that is safe in a file's name, a template and a Terraform address. Different names stay different."""
    if re.fullmatch(r"[a-z0-9_]{1,40}", name):
        return name
    digest = blake2b(name.encode(errors="replace"), digest_size=4).hexdigest()
    return f"{re.sub(r'[^a-z0-9]+', '_', name.lower()).strip('_')[:40]}_{digest}"
