"""SWE-agent's `.traj` files."""

import json
from typing import Any

import msgspec
from msgspec import Struct, field

from reknit.evidence.attributes import label
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Amount, Count, made_up_id
from reknit.evidence.files.messages import AskedCall
from reknit.evidence.files.runs import RecordedRun
from reknit.evidence.recorded_signs import parsed
from reknit.formats import Usage


class _Stats(Struct):
    instance_cost: Amount | None = None
    tokens_sent: Count | None = None
    tokens_received: Count | None = None
    api_calls: Count | None = None


class _Info(Struct):
    model_stats: _Stats = field(default_factory=_Stats)
    exit_status: str | None = None


class _Step(Struct):
    action: str | None = None
    observation: Any = None


class _Trajectory(Struct):
    trajectory: list[_Step] = field(default_factory=list)
    info: _Info = field(default_factory=_Info)
    replay_config: Any = None
    attempts: list["_Trajectory"] = field(default_factory=list)


class SweAgent(FileReader):
    """Reads one run. It keeps tokens and cost only for the whole run."""

    name = "swe-agent"

    def claims(self, document: Json) -> bool:
        """By steps that have an action and an observation."""
        match document:
            case {"trajectory": [{"action": _, "observation": _}, *_]} | {"trajectory": [], "info": dict()}:
                return True
        return "attempts" in document and "info" in document

    def read(self, document: Json, place: Place) -> Records:
        """The run's spans. A tool's name is its command's first word."""
        raw = msgspec.convert(document, _Trajectory, strict=False)
        attempts = raw.attempts or [raw]
        steps = [step for attempt in attempts for step in attempt.trajectory]
        stats = raw.info.model_stats
        model = _model(attempts[0].replay_config)
        trace_id = made_up_id(place.file_name, json.dumps(msgspec.to_builtins((steps, stats))))
        run = RecordedRun(self.name, trace_id, place.file_name)
        for step in steps:
            if not stats.api_calls or len(run.models) < stats.api_calls:  # it adds a step of its own at a limit
                run.add_model_call(model)
            if command := (step.action or "").strip():
                run.models[-1].reply.has_more = True
                call = run.add_tool_call(AskedCall("", label(command.split()[0]), {"command": command}))
                run.settle(call, step.observation)
        usage = Usage(stats.tokens_sent, stats.tokens_received or 0) if stats.tokens_sent else None
        run.match_totals(model, stats.api_calls, usage, stats.instance_cost)
        if "exit_" in (raw.info.exit_status or "") and raw.info.exit_status != "exit_command":
            run.failure = raw.info.exit_status
        return run.spans()


def _model(config: Any) -> Any:
    match parsed(config):
        case {"agent": {"model": {"name": name}}}:
            return name
    return None
