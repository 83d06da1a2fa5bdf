"""A supervisor in a process of its own, whose log is JSON in a file."""

import json
import ssl
import subprocess
from contextlib import contextmanager

import httpx2
from typer.testing import CliRunner

from reknit.cli import app
from reknit.config.tokens import load_tokens
from testkit.helpers import eventually
from testkit.serving import Served, serve_command


def reknit(*arguments):
    return CliRunner().invoke(app, [str(one) for one in arguments], catch_exceptions=False)


def logged(folder):
    """Fails on any line that is not a JSON object."""
    *whole_lines, _ = (folder / "log").read_text().split("\n")
    return [json.loads(line) for line in whole_lines]


def said(folder, words):
    return eventually(lambda: [line for line in logged(folder) if words in line["message"]])[-1]


@contextmanager
def supervisor(folder, *options, authority=None):
    command = serve_command(folder, "--log-format", "json", "--grpc-port", "0", *map(str, options))
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            eventually(lambda: process.poll() is not None or "listening on" in (folder / "log").read_text())
            assert process.poll() is None, (folder / "log").read_text()
            ready = said(folder, "listening on")
            verify = ssl.create_default_context(cafile=authority) if authority else False
            with httpx2.Client(base_url=ready["url"], timeout=120, trust_env=False, verify=verify) as http:
                yield Served(ready["url"], ready["grpc"], load_tokens(), http, process=process)
        finally:
            process.kill()
