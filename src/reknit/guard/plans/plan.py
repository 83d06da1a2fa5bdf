"""`reknit.Plan`: the plan's data, and the ways to come by one."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, Self

from reknit.guard.plans import spec


class Plan(spec.PlanSpec):
    __doc__ = spec.PlanSpec.__doc__

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """From a YAML or JSON file with the same keys."""
        from reknit.common.yaml_files import MAX_BYTES, YamlDocument, YamlError  # late: PyYAML is slow to load

        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"{path}: a plan may take at most {MAX_BYTES // 2**20} MiB")
        try:
            return cls.from_data(YamlDocument(str(path)).read(content))
        except YamlError as error:
            raise ValueError(str(error)) from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @classmethod
    def write(
        cls,
        task: str,
        *,
        client: Any,
        model: str,
        tools: Iterable[Callable[..., Any] | Mapping[str, Any]],
        **options: Any,
    ) -> Self:
        """Have a model plan the task, from the task and the tools' descriptions alone.

        client: an openai, groq or anthropic client. tools: functions, or the descriptions that the agent's model gets.
        options: the plan's own, such as `ask`, which the model has no say in.
        """
        from reknit.guard.plans import planner

        return planner.write(cls, task, client, model, tools, options)

    @classmethod
    async def write_async(
        cls,
        task: str,
        *,
        client: Any,
        model: str,
        tools: Iterable[Callable[..., Any] | Mapping[str, Any]],
        **options: Any,
    ) -> Self:
        """`write`, with an async client."""
        from reknit.guard.plans import planner

        return await planner.write_async(cls, task, client, model, tools, options)
