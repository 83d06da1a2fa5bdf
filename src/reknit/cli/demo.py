"""`reknit demo`"""

import json
from typing import Annotated

import typer


def demo(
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
    from rich.console import Console

    from reknit.demo import faults, show
    from reknit.demo.processes import DemoError
    from reknit.demo.rig import Rig

    if rate is not None and not 0.01 <= rate <= 100:
        raise typer.BadParameter("give from 0.01 to 100 runs a second.", param_hint="--rate")
    if model_url is not None and not model_url.startswith(("http://", "https://")):
        raise typer.BadParameter("give an address such as http://127.0.0.1:8080/v1.", param_hint="--model-url")
    if model and not model_url:
        raise typer.BadParameter("say with --model-url which server has it.", param_hint="--model")
    try:
        chosen = faults.choose(fault or (), real_model=model_url is not None)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--fault") from None

    try:
        if model_url and not model:
            from reknit.demo.real_model import only_model

            model = only_model(model_url)
        rig = Rig(rate=rate or (1 if model_url else 10), model_url=model_url, model=model)
        result = show.run(rig, chosen, Console(stderr=as_json, highlight=False), watch=watch)
    except (DemoError, ApiError) as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps({"incidents": result.incidents}, indent=2))
    if result.unjudged:
        typer.echo(f"No verdict on {', '.join(result.unjudged)}.", err=True)
        raise typer.Exit(1)
    if result.cut_short:
        raise typer.Exit(130)
