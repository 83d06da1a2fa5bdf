"""Someone who follows one page from the top, and runs all that it shows."""

import re
import shlex
import subprocess
import sys
from collections import deque

import pytest
from typer.testing import CliRunner

from reknit.cli import app
from testkit.serving import own_process
from tests.docs import manual

_REGISTRY = "it needs a package registry; `make plain-install` installs the package in CI"
_DEMO = "it takes a minute; tests/demo/test_command.py::"

# The lines that are not run here, each with its reason. `check_without_running` does what can be done for them.
NOT_RUN = {
    "make demo": _DEMO + "test_every_fault_is_taken_to_its_verdict runs it",
    "make test": "it is what runs this",
    "pip install": _REGISTRY,
    "reknit demo": _DEMO + "test_every_fault_is_taken_to_its_verdict runs it",
    "reknit demo --watch": _DEMO + "test_faults_are_switched_while_a_model_server_of_ones_own_is_watched runs it",
    "reknit demo --model-url": _DEMO + "test_faults_are_switched_while_a_model_server_of_ones_own_is_watched runs it",
    "reknit gateway": "tests/gateway/test_commands.py::test_it_serves_tls_alone_reloads_and_drains runs it",
    "kubectl": "it needs a cluster",
    "SIGNOZ_URL=...": "it needs a real SigNoz",
}


def is_run(line):
    return not line.startswith(tuple(NOT_RUN))


def check_without_running(line):
    words, project = line.split(), (manual.ROOT / "pyproject.toml").read_text()
    if words[0] == "reknit":
        manual.parse(line)
    elif words[0] == "make":
        assert f"\n{words[1]}:" in (manual.ROOT / "Makefile").read_text()
    elif words[0] == "pip":
        assert all(f"\n{extra} = [" in project for extra in re.findall(r"\w+", words[2]))
    elif words[0] == "kubectl":
        assert all((manual.ROOT / path).exists() for path in re.findall(r" -[fk] (\S+)", line))
    else:
        assert words[-3:-1] == ["pytest", "-m"] and f'"{words[-1]}: ' in project


class Reader:
    def __init__(self, page, folder, monkeypatch, stack):
        self.page, self.folder, self.monkeypatch, self.stack = page, folder, monkeypatch, stack
        self.names = {"__name__": "example"}  # shared by the page's Python blocks
        self.instead = {}  # for placeholders, and for addresses beyond this machine
        self.served = None  # the latest supervisor that a line started
        self.programs = deque(manual.blocks("python", pages=[page]))
        shell = manual.blocks(*manual.SHELL, pages=[page])
        self.lines = deque(line for block in shell for line in block.commands() if is_run(line))

    def yaml(self):
        return manual.blocks("yaml", pages=[self.page])[0].text

    def python(self, **given):
        """The next block, with the names that it takes for granted. A closing `# SomeError: ...` must come true."""
        block = self.programs.popleft()
        self.names.update(given)
        code = compile("\n" * block.line + block.text, manual.ROOT / self.page, "exec")
        if not (shown := re.search(r"^# ([A-Z]\w+: .*\n(# .*\n)*)\Z", block.text, re.MULTILINE)):
            exec(code, self.names)
            return
        with pytest.raises(Exception) as raised:
            exec(code, self.names)
        assert f"{raised.typename}: {raised.value}" == shown[1].replace("\n# ", " ").strip()

    def command(self, *, typed=None):
        """The next line. It must succeed, and its output is given back."""
        line = self.lines.popleft()
        for shown, real in self.instead.items():
            line = re.sub(rf"(?<!\w){re.escape(shown)}(?!\w)", real, line)
        assert not (far := re.findall(r"://(?!(?:\S+@)?127\.0\.0\.1)\S+", line)), f"give a stand-in for {far}"
        program, *words = shlex.split(line)
        if program == "export":
            name = words[0].partition("=")[0]
            self.monkeypatch.setenv(name, self._shell(f'{line}; printf %s "${name}"'))
        elif program == "touch":
            self._shell(line)
        elif program != "reknit":
            pytest.fail(f"{self.page}: nothing runs `{line}`. Teach the Reader to, or give the reason in NOT_RUN.")
        elif words[0] == "serve" and "--check" not in words:
            options = [word.replace("0.0.0.0", "127.0.0.1") for word in words[1:]]
            self.served = self.stack.enter_context(own_process(self.folder, *options))
        else:
            return self.reknit(*words, typed=typed)
        return ""

    def reknit(self, *words, typed=None):
        done = CliRunner().invoke(app, words, input=typed, catch_exceptions=False)
        assert done.exit_code == 0, f"reknit {shlex.join(words)}\n{done.output}"
        return done.stdout

    def start(self, file):
        """A program that goes on while the page does."""
        process = self.stack.enter_context(subprocess.Popen([sys.executable, file]))
        self.stack.callback(process.kill)
        return process

    def finish(self):
        while self.programs:
            self.python()
        while self.lines:
            self.command()

    def _shell(self, script):
        return subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout
