"""`reknit demo`"""

from typing import Annotated, Literal

import typer

from reknit.cli.common import fail, print_json


def demo(
    scenario: Annotated[
        Literal["healing", "flight", "coding", "gateway", "rollout"],
        typer.Option(
            help="'flight' stops a run that leaves its plan; 'coding' rewinds a failed run; "
            "'gateway' heals an agent that has no Reknit in it; 'rollout' proves one change and stops another."
        ),
    ] = "healing",
    fault: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A failure mode to inject, or 'none'; repeat it for several.",
            show_default="tool_errors, context_overload, cost_spike",
        ),
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="N", help="Runs a second.", show_default="10, or 1 with a real model")
    ] = None,
    model_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="A real OpenAI-compatible server. It is sent OPENAI_API_KEY, if set."),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model to ask for at --model-url.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Stay up, with a switch for each fault.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the incidents as JSON at the end.")] = False,
) -> None:
    """Break a sample crew of agents, and watch it be cured and the cure be measured."""
    from reknit.client.api import ApiError
    from reknit.demo.harness.processes import DemoError

    if scenario != "healing" and (fault or rate is not None or model_url or model or (watch and scenario != "coding")):
        takes = "only --watch and --json" if scenario == "coding" else "only --json"
        raise typer.BadParameter(f"{scenario} takes {takes}.", param_hint="--scenario")
    try:
        if scenario == "coding":
            from reknit.cli.views.coding_demo import coding_demo

            coding_demo(watch=watch, as_json=as_json)
        elif scenario == "flight":
            _flight(as_json)
        elif scenario == "gateway":
            _gateway(as_json)
        elif scenario == "rollout":
            _rollout(as_json)
        else:
            _healing(fault or [], rate, model_url, model, watch=watch, as_json=as_json)
    except (DemoError, ApiError) as error:
        fail(error)


def _flight(as_json: bool) -> None:
    from rich.console import Console

    from reknit.demo.flight import scenario as flight

    result = flight.play(Console(stderr=as_json, highlight=False))
    if as_json:
        print_json(result)


def _gateway(as_json: bool) -> None:
    from rich.console import Console

    from reknit.demo.proxied import scenario as proxied

    result = proxied.play(Console(stderr=as_json, highlight=False))
    if as_json:
        print_json(result)


def _rollout(as_json: bool) -> None:
    from rich.console import Console

    from reknit.demo.rollout import scenario as rollout

    result = rollout.play(Console(stderr=as_json, highlight=False))
    if as_json:
        print_json(result)


def _healing(
    names: list[str], rate: float | None, model_url: str | None, model: str | None, *, watch: bool, as_json: bool
) -> None:
    from rich.console import Console

    from reknit.client.codec import to_json
    from reknit.demo.research import faults
    from reknit.demo.research import scenario as show
    from reknit.demo.research.processes import DemoProcesses

    if rate is not None and not 0.01 <= rate <= 100:
        raise typer.BadParameter("give from 0.01 to 100 runs a second.", param_hint="--rate")
    if model_url is not None and not model_url.startswith(("http://", "https://")):
        raise typer.BadParameter("give an address such as http://127.0.0.1:8080/v1.", param_hint="--model-url")
    if model and not model_url:
        raise typer.BadParameter("say with --model-url which server has it.", param_hint="--model")
    try:
        chosen = faults.choose(names, real_model=model_url is not None)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--fault") from None

    if model_url and not model:
        from reknit.demo.research.real_model import only_model

        model = only_model(model_url)
    processes = DemoProcesses(rate=rate or (1 if model_url else 10), model_url=model_url, model=model)
    result = show.run(processes, chosen, Console(stderr=as_json, highlight=False), watch=watch)
    if as_json:
        print_json({"incidents": to_json(result.incidents)})
    if result.unjudged:
        fail(f"No verdict on {', '.join(result.unjudged)}.")
    if result.cut_short:
        raise typer.Exit(130)
