"""`reknit gateway` and `reknit exec`, as processes."""

import asyncio
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
import trustme
import typer
import yaml
from typer.testing import CliRunner

from reknit.cli import app
from reknit.config.load import ConfigError, load_config, parse_config
from testkit.gateway.serving import TOKEN
from testkit.helpers import eventually, free_port
from tests.gateway.agents import CHAT, hello

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
REKNIT = [sys.executable, "-m", "reknit"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
SPENDER = """
import json, os, sys, urllib.request as web
body = json.dumps({"model": "gpt-4o", "max_tokens": 100, "messages": [{"role": "user", "content": "word " * 700}]})
def post(url):
    try:
        return web.urlopen(web.Request(url, body.encode(), {"Authorization": "Bearer sk-own"})).status
    except web.HTTPError as error:
        return error.code
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
print(url.split("/")[2], post(url.replace("rk_exec_", "guess")), *[post(url) for _ in range(4)], sys.stdin.read())
sys.exit(7)
"""


def test_exec_holds_one_budget_over_all_calls_and_passes_on_the_status(gateway, tmp_path):
    variables = {**os.environ, "OPENAI_BASE_URL": f"{gateway.provider.url}/v1"}
    command = [*REKNIT, "exec", "--budget-usd", "0.01", "--", sys.executable, "-c", SPENDER]
    done = subprocess.run(command, env=variables, cwd=tmp_path, input="typed", **PIPES)
    address, *said = done.stdout.split()
    assert (done.returncode, said) == (7, ["401", "200", "200", "402", "402", "typed"])
    assert re.match(
        r"Reknit: spent \$0.0070* of \$0.010* on 2 model calls and 2,200 tokens. A budget refused 2", done.stderr
    )
    assert {one.headers["Authorization"] for one in gateway.provider.received} == {"Bearer sk-own"}
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(address.partition(":")[2])))


def test_exec_says_what_to_write_for_a_model_with_no_price(gateway, tmp_path):
    def spend():
        variables = {**os.environ, "OPENAI_BASE_URL": f"{gateway.provider.url}/v1"}
        program = SPENDER.replace("gpt-4o", "llama3:8b")
        command = [*REKNIT, "exec", "--budget-usd", "1", "--", sys.executable, "-c", program]
        return subprocess.run(command, env=variables, cwd=tmp_path, input="", **PIPES)

    refused = spend()
    assert refused.stdout.split()[2:] == ["402"] * 4 and "dollars for a million tokens" in refused.stderr
    [advice] = re.findall(r"`(gateway: .*?)` in reknit.yaml", refused.stderr)
    (tmp_path / "reknit.yaml").write_text(advice.replace("...", "0.5"))
    assert spend().stdout.split()[2:] == ["200"] * 4


def test_exec_passes_on_a_signal(tmp_path):
    command = [*REKNIT, "exec", "sh", "-c", "echo $$; exec sleep 60"]
    with subprocess.Popen(command, cwd=tmp_path, **PIPES) as process:
        child = int(process.stdout.readline())
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
        assert "saw no model call" in process.stderr.read()
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--", "/no/such/command"], 127, "Cannot run"),
        (["--budget-usd", "nan", "--", "true"], 2, "dollars"),
        (["--service", "a/b", "--", "true"], 2, "letters"),
    ],
)
def test_exec_says_what_is_wrong(arguments, status, said):
    result = CliRunner().invoke(app, ["exec", *arguments])
    assert result.exit_code == status and said in result.output


def test_it_serves_tls_alone_reloads_and_drains(gateway, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    trusted = ssl.create_default_context()
    authority.configure_trust(trusted)
    config = {"providers": {"main": {"url": f"{gateway.provider.url}/v1", "key_env": "MAIN_KEY"}}}
    config["services"] = {"support": {"gateway": {"budget": {"usd": 0}}}}
    (tmp_path / "reknit.yaml").write_text(yaml.safe_dump(config))
    variables = {**os.environ, "REKNIT_AGENT_TOKEN": TOKEN, "REKNIT_URL": f"http://127.0.0.1:{free_port()}"}
    command = [*REKNIT, "gateway", "--port", "0", "--tls-cert", "cert.pem", "--drain", "60"]
    with subprocess.Popen(command, env=variables, cwd=tmp_path, **PIPES) as process, ThreadPoolExecutor() as pool:
        try:
            url = process.stdout.readline().split()[-1]
            http = httpx2.Client(base_url=url, verify=trusted, headers={"api-key": TOKEN}, trust_env=False, timeout=60)
            assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
            assert http.post(CHAT, json=hello()).status_code == 402
            (tmp_path / "reknit.yaml").write_text(yaml.safe_dump({**config, "services": {}}))
            process.send_signal(signal.SIGHUP)
            eventually(lambda: http.post(CHAT, json=hello()).status_code == 200)
            assert 'reknit_gateway_tokens_total{service="support"} 1100' in http.get("/metrics").text

            release = threading.Event()

            async def answer_late(request):
                await asyncio.to_thread(release.wait, 60)

            gateway.provider.respond = answer_late
            under_way = pool.submit(http.post, CHAT, json=hello())
            eventually(lambda: len(gateway.provider.received) == 2)
            process.terminate()
            eventually(lambda: http.get("/readyz").status_code == 503)
            release.set()
            assert under_way.result().status_code == 200
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("providers: {main: {url: api.openai.com}}", "whole address"),
        ("providers: {main: {url: 'https://me:secret@x.example'}}", "key_env"),
        ("providers: {main: {url: 'https://x.example', key_env: sk-secret}}", "not the key"),
        ("providers: {a/b: {url: 'https://x.example'}}", "part of an address"),
        ("gateway: {budget: {usd: -1}}", "greater than or equal to 0"),
        ("gateway: {stop_loop: true}", "did you mean 'stop_loops'"),
        ("gateway: {daily_budget: {seconds: 5}}", "usd, tokens or steps"),
        ("services: {s: {gateway: {failover: {gpt-4o: [spare, gpt-4.1]}}}}", "'spare', which is not declared"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(text, said):
    with pytest.raises(ConfigError, match=said) as found:
        parse_config(text)
    assert "secret" not in str(found.value)


def test_the_manifests_ask_for_what_the_gateway_has(gateway):
    *_, deployment = yaml.safe_load_all((DEPLOY / "kubernetes-gateway/gateway.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    composed = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["gateway"]
    for (name, *arguments), allowed in [
        (container["args"], pod["terminationGracePeriodSeconds"]),
        (composed["command"], int(composed["stop_grace_period"].rstrip("s"))),
    ]:
        given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        assert given["drain"] + given["grace"] < allowed
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert httpx2.get(gateway.url + container[probe]["httpGet"]["path"], trust_env=False).status_code == 200
    for file, variables in [
        ("kubernetes/reknit.yaml", [one["name"] for one in container["env"]]),
        ("reknit.yaml", composed["environment"]),
    ]:
        assert all(provider.key_env in variables for provider in load_config(DEPLOY / file).providers.values())


def test_exec_keeps_two_addresses_of_one_library_apart(gateway, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", gateway.provider.url)
    monkeypatch.setenv("OPENAI_API_BASE", gateway.spare.url)
    script = (
        "import os, urllib.request as web\n"
        "for name in 'OPENAI_BASE_URL', 'OPENAI_API_BASE':\n"
        "    web.urlopen(web.Request(os.environ[name] + '/models', None, {'Authorization': name}))"
    )
    assert subprocess.run([*REKNIT, "exec", "--", sys.executable, "-c", script], **PIPES).returncode == 0
    keys = [[sent.headers["Authorization"] for sent in one.received] for one in (gateway.provider, gateway.spare)]
    assert keys == [["OPENAI_BASE_URL"], ["OPENAI_API_BASE"]]


def test_exec_sends_no_key_of_openais_to_an_address_that_it_only_inferred(gateway, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", gateway.provider.url)
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-proj-for-the-proxy")
    script = (
        "import os, urllib.request as web\n"
        "for key in 'local', 'sk-proj-for-the-proxy', 'sk-proj-for-openai':\n"
        "    address = os.environ['OPENAI_API_BASE'] + '/models'\n"
        "    try: web.urlopen(web.Request(address, None, {'Authorization': 'Bearer ' + key}))\n"
        "    except web.HTTPError as error: print(error.read())"
    )
    ended = subprocess.run([*REKNIT, "exec", "--", sys.executable, "-c", script], **PIPES)
    keys = [sent.headers["Authorization"] for sent in gateway.provider.received]
    assert keys == ["Bearer local", "Bearer sk-proj-for-the-proxy"]
    assert "set OPENAI_API_BASE" in ended.stdout


def test_exec_passes_on_the_status_with_no_input_and_no_reader(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = ["sh", "-c", '"$@" <&-', "sh", *REKNIT, "exec", "--", "sh", "-c", "exit 7"]
    status = subprocess.call(command, cwd=tmp_path, stderr=writer)
    os.close(writer)
    assert status == 7
