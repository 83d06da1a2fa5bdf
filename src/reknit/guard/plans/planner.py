"""A plan written by a model. It sees the task and the tools' descriptions, and never a tool's result."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, TypeVar

from reknit.guard.active import active_guard
from reknit.guard.plans.spec import PlanSpec
from reknit.guard.runs import open_frame

P = TypeVar("P", bound=PlanSpec)
Tool = Callable[..., Any] | Mapping[str, Any]

_TRIES: Final = 2
_INSTRUCTIONS: Final = """\
Write the plan that an agent will be held to while it does the user's task.
List only the tools that change something and that the task needs, each with the most calls that it needs.
Tools that only read are always allowed, so leave them out. If the task needs no change, list no steps.
In `require`, put only what the task itself demands of a call's arguments, as CEL expressions on `args`,
such as args.price <= 400 or args.to == 'ann@example.com'. Do not guess at values that the task does not give.
If the task limits the sum of an argument over several calls, list it in `totals`.

The tools that change something:
"""


def write(kind: type[P], task: str, client: Any, model: str, tools: Iterable[Tool], options: Mapping[str, Any]) -> P:
    """Have a model write a plan, and write it again if the first cannot be used."""
    planning = _Planning(task, client, model, tools)
    plan = None
    while plan is None:
        plan = planning.read(kind, planning.send(), options)
    return plan


async def write_async(
    kind: type[P], task: str, client: Any, model: str, tools: Iterable[Tool], options: Mapping[str, Any]
) -> P:
    """`write`, with an async client."""
    if hasattr(client, "__enter__"):  # known before the call, which would block the loop and be paid for
        raise TypeError("with a client that is not async, use `reknit.Plan.write(...)`")
    planning = _Planning(task, client, model, tools)
    plan = None
    while plan is None:
        plan = planning.read(kind, await planning.send(), options)
    return plan


class _Planning:
    def __init__(self, task: str, client: Any, model: str, tools: Iterable[Tool]) -> None:
        frame = open_frame()
        if frame is not None and frame.run.tool_calls:
            raise RuntimeError("write the plan before the run calls any tool: a result could steer what it allows")
        self._client = client
        self._model = model
        self._tries = 0
        self._writes = {}
        for tool in tools:
            described = _described(tool)
            if not _reads_only(tool, described["name"]):
                self._writes[described["name"]] = described
        if not self._writes:
            raise ValueError("no tool here writes, so there is nothing to plan; use reknit.Plan(goal, steps=[])")
        self._system = _INSTRUCTIONS + "\n".join(json.dumps(tool) for tool in self._writes.values())
        self._messages = [{"role": "user", "content": task}]

    def send(self) -> Any:
        self._tries += 1
        schema = _schema(list(self._writes))
        if hasattr(self._client, "chat"):
            return self._client.chat.completions.create(
                model=self._model,
                messages=[{"role": "system", "content": self._system}, *self._messages],
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "plan", "strict": True, "schema": schema},
                },
            )
        return self._client.messages.create(
            model=self._model,
            max_tokens=4096,
            system=self._system,
            messages=self._messages,
            output_config={"format": {"type": "json_schema", "schema": schema}},
        )

    def read(self, kind: type[P], reply: Any, options: Mapping[str, Any]) -> P | None:
        """The plan in the model's answer, or None if the model is to try again."""
        if inspect.iscoroutine(reply):
            reply.close()
            raise TypeError("with an async client, use `await reknit.Plan.write_async(...)`")
        if hasattr(reply, "choices"):
            said = reply.choices[0].message.content or ""
        else:
            said = "".join(block.text for block in reply.content if block.type == "text")
        try:
            plan = kind.from_data(self._checked(json.loads(said)))
        except (ValueError, KeyError, TypeError) as error:
            if self._tries >= _TRIES:
                raise ValueError(f"{self._model} wrote no usable plan in {_TRIES} tries: {error}") from None
            correction = f"That plan cannot be used: {error}. Write it again."
            self._messages += [{"role": "assistant", "content": said or "{}"}, {"role": "user", "content": correction}]
            return None
        written = kind(**{"goal": plan.goal, "steps": plan.steps, "totals": plan.totals, **options})
        vars(written)["is_fixed_text"] = False  # it restates the task
        return written

    def _checked(self, draft: Any) -> dict[str, Any]:
        totals = {total["argument"]: total["at_most"] for total in draft["totals"]}
        steps = []
        for step in draft["steps"]:
            if (tool := self._writes.get(step["tool"])) is None:
                raise ValueError(f"there is no tool {step['tool']!r} that writes")
            if type(step["times"]) is not int:
                raise ValueError("times must be a whole number")
            known = tool["arguments"]
            adds = {name: f"args.{name}" for name in totals if name in known}
            steps.append({"tool": step["tool"], "times": step["times"], "require": step["require"], "adds": adds})
            for name in re.findall(r"\bargs\.(\w+)", " ".join(step["require"])):
                if name not in known:
                    raise ValueError(f"{step['tool']} has no argument {name!r}")
        return {"goal": draft["goal"], "steps": steps, "totals": totals}


def _schema(tools: list[str]) -> dict[str, Any]:
    def record(**fields: Any) -> dict[str, Any]:
        return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}

    def list_of(item: Any) -> dict[str, Any]:
        return {"type": "array", "items": item}

    words = {"type": "string"}
    step = record(tool={**words, "enum": tools}, times={"type": "integer"}, require=list_of(words))
    return record(goal=words, steps=list_of(step), totals=list_of(record(argument=words, at_most={"type": "number"})))


def _reads_only(tool: Tool, name: str) -> bool:
    options = active_guard().tool_options(name)
    if options is None and hasattr(tool, "reknit_tool"):  # another guard's decorator declared it
        _, options = tool.reknit_tool
    return options is not None and options.read_only


def _described(tool: Any) -> dict[str, Any]:
    if isinstance(tool, Mapping):
        given = tool.get("function", tool)
        schema = given.get("parameters") or given.get("input_schema") or {}
        name = given["name"]
        about = given.get("description")
        arguments = schema.get("properties", {})
    elif hasattr(tool, "tool_call_schema"):  # LangChain's
        name = tool.name
        about = tool.description
        arguments = tool.args
    else:
        name = getattr(tool, "reknit_tool", (tool.__name__,))[0]
        about = inspect.getdoc(tool)
        parameters = inspect.signature(tool).parameters.items()
        arguments = {
            key: "" if one.annotation is one.empty else inspect.formatannotation(one.annotation)
            for key, one in parameters
        }
    return {"name": name, "description": about or "", "arguments": arguments}
