"""`reknit serve`"""

import gc
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from reknit.cli.common import DatabaseUrl, DataDir, fail, plain
from reknit.core.roles import DEFAULT_PORT, ROLES, token_file, token_variable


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
    no_console: Annotated[bool, typer.Option("--no-console", help="Serve the API alone.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Check the configuration, and exit.")] = False,
) -> None:
    """Run the supervisor: receive telemetry, detect failures, cure them and verify the cures."""
    from reknit.config.load import DEFAULT_FILE, ConfigError, load_config
    from reknit.config.tokens import TokenError

    try:
        settings = load_config(config)
    except ConfigError as error:
        fail(error)
    source = config or (DEFAULT_FILE if DEFAULT_FILE.exists() else "the defaults")
    if check:
        typer.echo(f"No mistakes in {source}.")
        return

    if no_console:
        settings = settings.model_copy(update={"console": settings.console.model_copy(update={"enabled": False})})
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log repeats what we report, less clearly
    gc.disable()  # loading makes no garbage; the server turns it on again
    from reknit.config.storage import StorageError, choose_storage
    from reknit.server import run
    from reknit.server.assembly import ServeError

    try:
        storage = choose_storage(database_url, data_dir)
    except StorageError as error:
        fail(error)

    def announce(addresses: run.Addresses) -> None:
        tokens = [token_variable(role) if os.environ.get(token_variable(role)) else None for role in ROLES]
        in_files = [] if all(tokens) else [str(token_file("agent").parent)]
        # The link signs its reader in, so it must not land in a log file.
        link = addresses.console if sys.stdout.isatty() else f"{addresses.url}, where `reknit console` signs you in"
        typer.echo(
            f"Reknit is listening on {addresses.url}\n"
            f"  API      {addresses.url}/docs\n"
            f"  gRPC     {addresses.grpc or 'off, because its port cannot be used; choose one with --grpc-port'}\n"
            f"  Console  {link if addresses.console else 'off'}\n"
            f"  Policy   {settings.policy.mode}, from {source}\n"
            f"  Evidence {f'SigNoz at {settings.signoz.api()}' if settings.signoz else 'embedded'}\n"
            f"  Data     {storage}\n"
            f"  Tokens   {', '.join([*in_files, *filter(None, tokens)])}"
        )

    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("reknit").setLevel(logging.INFO)
    try:
        run.serve(settings, storage, host, port, grpc_port, announce)
    except (ServeError, TokenError) as error:
        fail(error)


class _PlainFormatter(logging.Formatter):
    """Pages quote telemetry, which must not drive the terminal or forge a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))
