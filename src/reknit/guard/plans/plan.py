"""`reknit.Plan`: the plan's data, and the ways to come by one."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any, Self

from reknit.guard.plans import spec


class Plan(spec.PlanSpec):
    """The writes that a run may make. Read-only tools are free, unless a step names them or `reads` is given.

    Args:
        goal: What the run is for, in words.
        steps: The calls that it allows.
        ordered: The steps must come in the order listed.
        totals: The most that the steps' `adds` may come to, such as {"fares": 400}.
        reads: The only read-only tools that are free.
        ask: Put a doubtful call to a person.
        ask_timeout: The seconds to wait for the answer.
        replans: How often the run may be rolled back and tried again.
        thresholds: The scores at which to `ask`, `roll_back` and `stop`.

    Example:
        plan = reknit.Plan("Book one flight", [reknit.Step("book_flight", require="args.price <= 400")])
        with reknit.run("book", plan=plan):
            agent.book(request)
    """

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a plan from a YAML or JSON file with the same keys. A mistake raises a ValueError that names it."""
        from reknit.common.yaml_files import MAX_BYTES, YamlDocument, YamlError  # late: PyYAML is slow to load

        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"{path}: a plan may take at most {MAX_BYTES // 2**20} MiB")
        try:
            plan = cls.from_data(YamlDocument(str(path)).read(content))
        except YamlError as error:
            raise ValueError(str(error)) from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        vars(plan)["is_fixed_text"] = True
        return plan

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

        Args:
            task: What the user asked for.
            client: An openai, groq or anthropic client.
            model: The model that writes the plan.
            tools: Functions, or the descriptions that the agent's model gets.
            options: The plan's own, such as `ask`, which the model has no say in.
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
