"""What the manifests ask of the supervisor, it has. No cluster is run."""

from pathlib import Path

import pytest
import typer
import yaml

from reknit.cli import app
from reknit.config.storage import URL_VARIABLE
from reknit.protocol.roles import ROLES, file_variable
from testkit.serving import in_process

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"


def pod(name):
    *_, workload = yaml.safe_load_all((DEPLOY / name).read_text())
    return workload["spec"]["template"]["spec"]


@pytest.mark.parametrize("name", ["kubernetes/supervisor.yaml", "kubernetes-postgres/replicas.yaml"])
def test_the_command_takes_the_arguments(name):
    command, *arguments = pod(name)["containers"][0]["args"]
    parsed = typer.main.get_command(app).commands[command].make_context(command, arguments)
    assert parsed.params["log_format"] == "json"


def test_the_probes_answer_and_each_token_is_mounted_where_its_variable_says(tmp_path):
    single = pod("kubernetes/supervisor.yaml")
    (container,) = single["containers"]
    with in_process(tmp_path) as served:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert served.http.get(container[probe]["httpGet"]["path"]).status_code == 200
    (folder,) = (mount["mountPath"] for mount in container["volumeMounts"] if mount["name"] == "tokens")
    (items,) = (volume["secret"]["items"] for volume in single["volumes"] if volume["name"] == "tokens")
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert [variables[file_variable(role)] for role in ROLES] == [f"{folder}/{item['path']}" for item in items]
    assert pod("kubernetes-postgres/replicas.yaml")["containers"][0]["env"][0]["name"] == URL_VARIABLE
