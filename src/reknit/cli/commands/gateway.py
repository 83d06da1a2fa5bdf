"""`reknit gateway` and `reknit exec`"""

import logging
import math
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reknit.cli.common import fail, plain
from reknit.cli.logs import LogFormat, LogFormatter
from reknit.protocol.gateway import DEFAULT_GATEWAY_PORT

if TYPE_CHECKING:
    from reknit.gateway.command import CommandOutcome
    from reknit.gateway.proxy import Proxy
    from reknit.server.runtime.tls import Certificate

ConfigFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The configuration.", show_default="reknit.yaml, if present")
]

_log = logging.getLogger("reknit.gateway")


def gateway(
    config: ConfigFile = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any.")] = DEFAULT_GATEWAY_PORT,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve TLS, with this PEM certificate chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its private key.", show_default="in the --tls-cert file")
    ] = None,
    max_body: Annotated[int, typer.Option(min=1, max=1024, metavar="MIB", help="The largest request.")] = 32,
    max_connections: Annotated[int, typer.Option(min=1, metavar="N", help="The most clients at once.")] = 4096,
    drain: Annotated[
        int, typer.Option(min=0, max=300, metavar="SECONDS", help="After SIGTERM, serve on for so long as not ready.")
    ] = 0,
    grace: Annotated[
        int, typer.Option(min=0, max=3600, metavar="SECONDS", help="Then wait so long for calls under way.")
    ] = 120,
    log_format: Annotated[LogFormat, typer.Option(help="json writes one object a line.")] = "text",
) -> None:
    """Guard agents in any language: set their base address to /SERVICE/PROVIDER here."""
    from reknit.config.load import ConfigError, load_config
    from reknit.config.tokens import TokenError, Tokens
    from reknit.gateway import process
    from reknit.gateway.errors import GatewayError
    from reknit.gateway.headers import Credentials
    from reknit.gateway.proxy import Proxy, ProxyOptions
    from reknit.gateway.server import listen

    log = LogFormatter(log_format, "The gateway")
    log.install()
    if tls_key and not tls_cert:
        fail("--tls-key needs --tls-cert.")
    _check_variables()
    try:
        settings = load_config(config)
        tokens = Tokens(roles=("agent",))
        credentials = Credentials(lambda token: tokens.role_of(token) == "agent", tokens.secrets)
        proxy = Proxy(settings, credentials, ProxyOptions(max_body=max_body * 2**20, max_connections=max_connections))
        certificate = _certificate(tls_cert, tls_key) if tls_cert else None
        listener = listen(host, port)
    except (ConfigError, TokenError, GatewayError) as error:
        fail(error)
    log.hide(lambda: [*tokens.secrets(), *(provider.key or "" for provider in proxy.providers.values())])

    def reload() -> None:
        try:
            if tls_cert is not None:
                _certificate(tls_cert, tls_key)  # a failed load would spoil the one in use
            proxy.configure(load_config(config))
            if certificate is not None:
                certificate.load()
        except (ConfigError, GatewayError) as error:
            _log.error("Nothing was reloaded. %s", error)
        else:
            _log.info("Reloaded")

    shown_host = f"[{host}]" if ":" in host else host
    url = f"{'https' if certificate else 'http'}://{shown_host}:{listener.getsockname()[1]}"
    options = process.ProcessOptions(
        tls=certificate.context if certificate else None,
        drain=drain,
        grace=grace,
        on_ready=lambda: _announce(url, proxy, tokens.sources(), log_format),
        reload=reload,
    )
    process.serve(proxy, listener, options)


def _certificate(chain: Path, key: Path | None) -> "Certificate":
    from reknit.gateway.errors import GatewayError
    from reknit.server.runtime.tls import Certificate, TlsError

    try:
        return Certificate(chain, key or chain)
    except TlsError as error:
        raise GatewayError(error) from None


def _announce(url: str, proxy: "Proxy", token_sources: list[str], log_format: LogFormat) -> None:
    from reknit.guard.options import supervisor_url

    headline = f"Reknit's gateway is listening on {url}"
    if log_format == "json":
        _log.info("%s", headline, extra={"fields": {"url": url, "providers": list(proxy.providers)}})
        return
    facts = [("Provider", f"{url}/SERVICE/{name} -> {provider.url}") for name, provider in proxy.providers.items()]
    facts += [("Supervisor", re.sub("//.*@", "//", supervisor_url())), ("Token", ", ".join(token_sources))]
    typer.echo("\n".join([headline, *(f"  {name:11}{fact}" for name, fact in facts)]))


def _check_variables() -> None:
    from reknit.guard import options

    try:
        options.read_mode()
        options.supervisor_url()
    except ValueError as error:
        fail(error)


def exec_command(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command and its arguments.")],
    service: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose calls they are.", show_default="the command's name")
    ] = None,
    budget_usd: Annotated[
        float | None, typer.Option(metavar="N", help="The most that all of the command's calls may cost.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Run a command behind a private gateway, and say what it spent."""
    from reknit.config.gateway import NAME
    from reknit.config.load import ConfigError, load_config
    from reknit.gateway.command import run_command
    from reknit.gateway.errors import GatewayError
    from reknit.guard.options import read_mode

    if budget_usd is not None and not (math.isfinite(budget_usd) and budget_usd >= 0):
        raise typer.BadParameter("give a number of dollars, zero or more.", param_hint="--budget-usd")
    if service is not None and not NAME.fullmatch(service):
        raise typer.BadParameter("use only letters, digits, '.', '_' and '-'.", param_hint="--service")
    _check_variables()
    if budget_usd is not None and read_mode() != "enforce":
        fail(f"REKNIT_MODE is {read_mode()}, so the budget would not hold. Unset it.")
    own_name = NAME.search(Path(command[0]).name)
    logging.getLogger("reknit").setLevel(logging.ERROR)  # the terminal is the command's
    try:
        outcome = run_command(
            command, load_config(config), service or (own_name[0] if own_name else "command"), budget_usd
        )
    except (ConfigError, GatewayError) as error:
        fail(error)
    except OSError as error:
        typer.echo(f"Cannot run {plain(command[0])}: {error.strerror}.", err=True)
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
    try:
        typer.echo(_spending(outcome, budget_usd), err=True)
    except OSError:  # as when a pipe's reader has left; the flush at exit would fail too, and replace the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    raise typer.Exit(outcome.status)


def _spending(outcome: "CommandOutcome", budget_usd: float | None) -> str:
    from reknit.common.figures import counted, dollars

    if not (outcome.calls or outcome.refused_calls):
        return "Reknit saw no model call. If the command made any, it ignores the base-address variables."
    of_budget = "" if budget_usd is None else f" of {dollars(budget_usd)}"
    used = f"{counted(outcome.calls, 'model call')} and {counted(outcome.tokens, 'token')}"
    said = [f"Reknit: spent {dollars(outcome.usd)}{of_budget} on {used}."]
    if outcome.unpriced_calls:
        said.append(f"That leaves out {counted(outcome.unpriced_calls, 'call')} whose cost is unknown.")
    if outcome.refused_calls:
        said.append(f"A budget refused {counted(outcome.refused_calls, 'call')}: {plain(outcome.last_refusal)}")
    return " ".join(said)
