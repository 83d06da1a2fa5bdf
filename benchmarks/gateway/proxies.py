"""Each proxy as a process on one core, on loopback, with whatever it would send outside turned off. It needs Linux."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from benchmarks.speed.processes import wait_until
from testkit.helpers import free_port

_KEY = "sk-benchmark-0123456789"
_LITELLM_LOCAL = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
# Portkey has no setting for where it listens, and takes every address.
_ON_LOOPBACK = """
const { Server } = require("node:net");
const listen = Server.prototype.listen;
Server.prototype.listen = function (port, ...rest) {
  return listen.call(this, port, "127.0.0.1", rest.find((one) => typeof one === "function"));
};
"""
_TENSORZERO = """
import signal, tensorzero
from pathlib import Path
gateway = tensorzero._start_http_gateway(
    config_file="tensorzero.toml", clickhouse_url=None, postgres_url=None, valkey_url=None, async_setup=False
)
Path("tensorzero.url").write_text(gateway.base_url)
signal.pause()
"""
_TENSORZERO_CONFIG = """
[gateway]
disable_pseudonymous_usage_analytics = true
observability.enabled = false
[models.main]
routing = ["main"]
[models.main.providers.main]
type = "openai"
model_name = "gpt-4o"
api_base = "{url}"
"""


@dataclass
class Target:
    name: str
    process: subprocess.Popen
    port: int
    path: str = "/v1/chat/completions"
    model: str = "gpt-4o"
    headers: dict = field(default_factory=lambda: {"Authorization": f"Bearer {_KEY}"})

    def megabytes(self):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1000


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def _started(name, command, folder, is_ready, variables=None, core=-1):
    cores = {sorted(os.sched_getaffinity(os.getppid()))[core]}
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "OPENAI_API_KEY": _KEY, **(variables or {})}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.getcwd()]))
    log = folder / f"{name}.log"
    with log.open("w") as output:
        pipes = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(command, cwd=folder, env=variables, **pipes)
    try:
        os.sched_setaffinity(process.pid, cores)
        wait_until(lambda: process.poll() is not None or is_ready(), name)
        if process.poll() is not None:
            raise SystemExit(f"{name} did not start:\n{log.read_text()[-2000:]}")
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def provider(folder):
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.gateway.provider", str(port)]
    with _started("provider", command, folder, lambda: _listens(port), core=0) as process:
        yield Target("No proxy", process, port)


@contextmanager
def reknit(folder, url):
    port = free_port()
    providers = {"main": {"url": url, "key_env": "OPENAI_API_KEY"}}
    (folder / "reknit.yaml").write_text(yaml.safe_dump({"providers": providers, "gateway": {"budget": {"usd": 5}}}))
    token = "rk_agent_" + "b" * 40
    variables = {"REKNIT_AGENT_TOKEN": token, "REKNIT_URL": url.removesuffix("/v1")}
    command = [sys.executable, "-m", "reknit", "gateway", "--port", str(port)]
    with _started("reknit", command, folder, lambda: _listens(port), variables) as process:
        yield Target(
            "Reknit", process, port, "/bench/main/chat/completions", headers={"Authorization": f"Bearer {token}"}
        )


@contextmanager
def litellm(folder, url, program):
    port = free_port()
    model = {"model_name": "gpt-4o", "litellm_params": {"model": "openai/gpt-4o", "api_base": url, "api_key": _KEY}}
    config = {"model_list": [model], "general_settings": {"master_key": _KEY}, "litellm_settings": {"telemetry": False}}
    (folder / "litellm.yaml").write_text(yaml.safe_dump(config))
    variables = {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_LOCAL}
    variables |= {"LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    command = [program, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    with _started("litellm", command, folder, lambda: _listens(port), variables) as process:
        yield Target("LiteLLM", process, port)


@contextmanager
def portkey(folder, url, script):
    port = free_port()
    (folder / "loopback.cjs").write_text(_ON_LOOPBACK)
    command = ["node", "--require", "./loopback.cjs", script, f"--port={port}", "--headless"]
    with _started("portkey", command, folder, lambda: _listens(port), {"NODE_ENV": "production"}) as process:
        target = Target("Portkey", process, port)
        target.headers |= {"x-portkey-provider": "openai", "x-portkey-custom-host": url}
        yield target


@contextmanager
def tensorzero(folder, url, python):
    (folder / "tensorzero.toml").write_text(_TENSORZERO_CONFIG.format(url=url))
    said = folder / "tensorzero.url"
    variables = {"TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1"}
    command = [python, "-c", _TENSORZERO]
    with _started("tensorzero", command, folder, lambda: said.exists() and said.read_text(), variables) as process:
        port = int(re.search(r":(\d+)", said.read_text())[1])
        yield Target("TensorZero", process, port, "/openai/v1/chat/completions", "tensorzero::model_name::main")
