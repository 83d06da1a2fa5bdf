"""The files in deploy/ agree with each other and with the product. No container is run."""

import re
from pathlib import Path

import pytest
import yaml

from reknit.config.load import load_config
from reknit.protocol.roles import DEFAULT_PORT, ROLES, token_variable

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
TEXTS = {path: path.read_text() for path in DEPLOY.rglob("*") if path.is_file() and path.name != ".env"}


def test_every_image_is_pinned_and_nothing_reaches_dockers_socket():
    text = "\n".join(TEXTS.values())
    images = re.findall(r"(?:image:|^FROM) (\S+)", text, re.MULTILINE)
    assert len(images) >= 10
    assert [image for image in images if not re.search(r":v?\d+\.\d+", image)] == []
    assert not re.search(r"docker\.sock|hostPath|privileged", text)


def test_the_casting_pins_every_component_and_turns_mcp_on():
    spec = yaml.safe_load(TEXTS[DEPLOY / "casting.yaml"])["spec"]
    parts = ("signoz", "ingester", "telemetrystore", "telemetrykeeper", "metastore", "mcp")
    assert all("image" in spec[part]["spec"] for part in parts)
    assert spec["mcp"]["spec"]["enabled"] is True


@pytest.mark.parametrize("folder", [".", "kubernetes"])
def test_the_configuration_loads_and_only_observes(folder):
    config = load_config(DEPLOY / folder / "reknit.yaml")
    assert (config.policy.mode, config.signoz.supervisor_url.endswith(f":{DEFAULT_PORT}")) == ("dry-run", True)


def test_the_example_names_every_secret_that_is_used_and_gives_none():
    example = dict(re.findall(r"^(\w+)=(.*)", TEXTS[DEPLOY / "example.env"], re.MULTILINE))
    assert set(example.values()) == {""}
    assert set(re.findall(r"\$\{(\w+)", TEXTS[DEPLOY / "compose.yaml"])) == example.keys()
    in_cluster = set(re.findall(r"key: (\w+)", TEXTS[DEPLOY / "kubernetes/supervisor.yaml"]))
    assert in_cluster == {"SIGNOZ_VIEWER_KEY", *map(token_variable, ROLES)} <= example.keys()
