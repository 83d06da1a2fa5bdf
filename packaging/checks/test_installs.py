"""Both distributions, installed outside the checkout as users install them. These need the package index."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from testkit.serving import in_process

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
GUARD = ROOT / "packaging/guard"
FRAMEWORKS = ["crewai", "google-adk", "strands-agents", "semantic-kernel", "llama-index", "arize-phoenix-otel"]
# Tests that between them use each dependency, and need no framework, whose own bounds would hide ours.
AT_LOWEST = [
    "tests/cli",
    "tests/config",
    "tests/store",
    "tests/stored/test_format_1.py::test_a_backup_restores",
    "tests/server/test_api.py",
    "tests/server/test_otlp_over_grpc.py",
    "tests/operations/test_tls.py",
    "tests/supervisor/test_delivery.py",
    "tests/evidence/test_decoding.py",
    "tests/guard/test_processes.py::test_a_collector_can_speak_grpc",
    "tests/plans/test_rollback.py",
]


def uv(*arguments, **options):
    return subprocess.check_output([sys.executable, "-m", "uv", "--quiet", *arguments], text=True, **options)


def install(folder, *what):
    """A new environment, and the folder of its programs."""
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv", *what, cwd=folder)
    return folder / "venv/bin"


def wheel(project, folder):
    """Built from the source archive, so that both are checked."""
    uv("build", project, "--out-dir", folder / "dist")
    return next((folder / "dist").glob("*.whl"))


def run(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def requirements(project):
    return tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]


def resolve(*wanted):
    pins = uv("pip", "compile", "--python", sys.executable, "-", input="\n".join(wanted))
    return dict(re.findall(r"^(\S+)==(\S+)", pins, re.MULTILINE))


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("REKNIT_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="module")
def guard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    return install(folder, "--constraint", ROOT / "constraints.txt", wheel(GUARD, folder))


def assert_guards(programs, folder, monkeypatch):
    with in_process(folder) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        done = run(folder, programs / "python", HERE / "agent.py", "trip-1")
        assert (done.stdout, done.stderr) == ("BudgetExceeded PlanViolation None\nheld\n", "")
        assert [found["service"] for found in served.get("runs")] == ["installed"] * 3


def assert_demo_heals(programs, folder):
    done = run(folder, programs / "reknit", "demo", "--fault", "tool_errors", "--rate", "20")
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_guard_is_small(guard):
    packages = json.loads(uv("pip", "list", "--python", guard.parent, "--format", "json"))
    files = [path for path in guard.parent.glob("lib/*/site-packages/**/*") if path.suffix != ".pyc"]
    megabytes = sum(path.stat().st_size for path in files if path.is_file()) / 1e6
    print(f"reknit-guard: {len(packages)} packages, {megabytes:.1f} MB")
    assert len(packages) <= 30
    assert megabytes <= 39  # half of it is CEL, with the libraries of its own command


def test_the_guard_works_alone(guard, tmp_path, monkeypatch):
    assert_guards(guard, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "asking",
    [
        ["reknit", "serve"],
        ["python", "-m", "reknit", "demo"],
        ["python", "-c", "from reknit.supervisor import CureCall"],
        ["python", "-c", "from reknit import rewind"],
    ],
)
def test_the_guard_alone_says_what_to_install_for_the_rest(guard, asking, tmp_path):
    done = run(tmp_path, guard / asking[0], *asking[1:])
    assert done.returncode == 1
    assert done.stderr.endswith("pip install .\n")


def test_the_guard_asks_for_nothing_that_the_whole_package_lacks():
    whole = {re.split(r"[<>=;]", one)[0] for one in requirements(ROOT)}
    assert {re.split(r"[<>=;]", one)[0] for one in requirements(GUARD)} <= whole


def test_the_guard_works_with_its_lowest_versions(tmp_path, monkeypatch):
    assert_guards(install(tmp_path, "--resolution", "lowest-direct", GUARD), tmp_path, monkeypatch)


def test_the_guard_installs_from_a_git_url(tmp_path, monkeypatch):
    assert_guards(install(tmp_path, f"git+{ROOT.as_uri()}#subdirectory=packaging/guard"), tmp_path, monkeypatch)


def test_the_whole_package_installs_from_a_git_url(tmp_path):
    programs = install(tmp_path, f"git+{ROOT.as_uri()}")
    assert run(tmp_path, programs / "reknit", "serve", "--check").returncode == 0


def test_the_whole_package_runs_the_demo_from_a_wheel(tmp_path):
    assert_demo_heals(install(tmp_path, "--constraint", ROOT / "constraints.txt", wheel(ROOT, tmp_path)), tmp_path)


@pytest.mark.timeout(900)
def test_the_whole_package_works_with_its_lowest_versions(tmp_path):
    programs = install(tmp_path, "--resolution", "lowest-direct", "--compile-bytecode", "--editable", ROOT)
    lowest = tmp_path / "lowest.txt"
    lowest.write_text(uv("pip", "freeze", "--python", programs.parent, "--exclude-editable"))
    checks = [
        "pytest",
        "pytest-timeout",
        "pytest-xdist",
        "hypothesis",
        "trustme",
        "jsonschema",
        "lark",
        "psycopg[binary]",
    ]
    uv("pip", "install", "--python", programs.parent, "--constraint", lowest, *checks)
    done = run(ROOT, programs / "pytest", "-q", "-n", "2", "--dist", "loadgroup", *AT_LOWEST)
    assert done.returncode == 0, done.stdout[-10_000:]
    assert_demo_heals(programs, tmp_path)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("project", [GUARD, ROOT], ids=["guard", "whole"])
def test_a_framework_and_all_that_it_needs_keep_their_versions(framework, project):
    alone = resolve(framework)
    together = resolve(framework, *requirements(project))
    assert {name: together.get(name) for name in alone} == alone
