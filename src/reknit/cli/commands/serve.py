"""`reknit serve`"""

import gc
import logging
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from reknit.cli.common import DatabaseUrl, DataDir, fail
from reknit.cli.logs import LogFormat, LogFormatter
from reknit.protocol.roles import DEFAULT_PORT

if TYPE_CHECKING:
    from reknit.config.model import Config
    from reknit.server.runtime.run import Addresses

_log = logging.getLogger("reknit.server")


def serve(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The configuration.", show_default="reknit.yaml, if present")
    ] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="For HTTP; 0 takes any.")] = DEFAULT_PORT,
    grpc_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="For OTLP over gRPC.", show_default="--port less 1"),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Serve TLS on both ports, with this PEM certificate chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its private key.", show_default="in the --tls-cert file")
    ] = None,
    log_format: Annotated[LogFormat, typer.Option(help="json writes one object a line.")] = "text",
    drain: Annotated[
        int, typer.Option(min=0, max=300, metavar="SECONDS", help="After SIGTERM, serve on for so long as not ready.")
    ] = 0,
    no_console: Annotated[bool, typer.Option("--no-console", help="Serve the API alone.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Check the configuration, and exit.")] = False,
) -> None:
    """Run the supervisor: receive telemetry, detect failures, cure them and verify the cures."""
    if not check:
        gc.disable()  # loading makes no garbage; the server turns it on again
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: None)  # a reload that comes too early must not end the process
    from reknit.config.load import DEFAULT_FILE, ConfigError, load_config

    path = config or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)

    def read() -> "Config":
        """A file that was there at the start and has gone is a mistake, not a wish for the defaults."""
        found = load_config(path)
        console = found.console.model_copy(update={"enabled": False})
        return found.model_copy(update={"console": console}) if no_console else found

    if check:
        try:
            read()
        except ConfigError as error:
            fail(error)
        typer.echo(f"No mistakes in {path or 'the defaults'}.")
        return

    def stop(reason: object) -> NoReturn:
        if log_format == "text":
            fail(reason)
        _log.critical("%s", reason)
        raise typer.Exit(1)

    log = LogFormatter(log_format)
    log.install()
    if tls_key and not tls_cert:
        stop("--tls-key needs --tls-cert.")
    from reknit.config.storage import StorageError, choose_storage
    from reknit.config.tokens import TokenError, load_tokens

    try:
        settings = read()
        storage = choose_storage(database_url, data_dir)
        tokens = load_tokens()
    except (ConfigError, StorageError, TokenError) as error:
        stop(error)
    log.hide(lambda: [*storage.secrets, *tokens.secrets()])

    def announce(addresses: "Addresses") -> None:
        facts = {
            "Policy": f"{settings.policy.mode}, from {path or 'the defaults'}",
            "Evidence": f"SigNoz at {settings.signoz.api()}" if settings.signoz else "embedded",
            "Data": str(storage),
            "Tokens": ", ".join(tokens.sources()),
        }
        _announce(addresses, facts, log_format)

    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log repeats what we report, less clearly
    from reknit.server.runtime import run
    from reknit.server.runtime.assembly import ServeError
    from reknit.server.runtime.tls import Certificate, TlsError

    try:
        certificate = Certificate(tls_cert, tls_key or tls_cert) if tls_cert else None
        options = run.ServeOptions(read_config=read, certificate=certificate, drain=drain)
        run.serve(settings, storage, tokens, host, port, grpc_port, announce, options)
    except (ServeError, StorageError, TlsError) as error:
        stop(error)


def _announce(addresses: "Addresses", facts: dict[str, str], log_format: LogFormat) -> None:
    headline = f"Reknit is listening on {addresses.url}"
    if log_format == "json":
        fields = {"url": addresses.url, "grpc": addresses.grpc} | {name.lower(): fact for name, fact in facts.items()}
        _log.info("%s", headline, extra={"fields": fields})
        return
    # The link signs its reader in, so it must not land in a log file.
    link = addresses.console if sys.stdout.isatty() else f"{addresses.url}, where `reknit console` signs you in"
    facts = {
        "API": f"{addresses.url}/docs",
        "gRPC": addresses.grpc or "off, because its port cannot be used; choose one with --grpc-port",
        "Console": str(link) if addresses.console else "off",
        **facts,
    }
    typer.echo("\n".join([headline, *(f"  {name:9}{fact}" for name, fact in facts.items())]))
