"""The demo as it is watched: a line for each stage, and in a terminal a live panel below them."""

import time
from collections.abc import Mapping, Sequence
from typing import Final, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from reknit.common.time import format_duration
from reknit.demo.research import tables
from reknit.demo.research.faults import Fault
from reknit.protocol.records import RunSummary
from reknit.store.incidents import Incident

_QUIET_SECONDS: Final = 60  # without the panel, a longer silence looks like a hang


class Display:
    """The demo's output."""

    def __init__(self, console: Console, faults: Mapping[str, Fault], *, planned: Sequence[str], keys: bool) -> None:
        self._console = console
        self._faults = faults
        self._rows = faults if keys else {name: faults[name] for name in planned}
        self._keys = keys
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_interactive else None
        self._began = time.time()
        self._on: frozenset[str] = frozenset()
        self._switched_on_at: dict[str, float] = {}  # by fault
        self._injected_at: dict[str, float] = {}  # by incident
        self._stages_printed: dict[str, int] = {}
        self._verdicts_printed: dict[str, str] = {}
        self._last_failure = ""
        self._said_at = self._began
        self.activity = ""

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def say(self, label: str, text: str, *, style: str = "cyan", at: float | None = None) -> None:
        """Print one line, with its time since the start."""
        self._said_at = time.time()
        start = Text.assemble((f"{(at or time.time()) - self._began:5.1f}s ", "dim"), (f"{label:<9}", style), " ")
        if self._live:
            line = Table.grid()
            line.add_column(no_wrap=True)
            line.add_column(overflow="fold")
            line.add_row(start, Text(text))
            self._console.print(line)
        else:
            self._console.print(start + Text(text), soft_wrap=True)

    def offer(self, text: str) -> None:
        """Print something to copy, never broken across lines."""
        self._console.print(Text(f"  {text}", "dim"), soft_wrap=True)

    def show_switches(self, on: frozenset[str]) -> None:
        """Print which faults have gone on or off."""
        for name in sorted(on - self._on):
            self._switched_on_at[name] = time.time()
            self._last_failure = name
            self._console.print()
            self.say("fault on", f"{name}: {self._faults[name].story}", style="bold red")
        for name in sorted(self._on - on):
            self.say("fault off", name, style="bold")
        self._on = on

    def show(self, incidents: Sequence[Incident], runs: Sequence[RunSummary], finished: int) -> None:
        """Print the incidents' new stages, and refresh the panel."""
        for incident in incidents:
            self._print_stages(incident)
        if self._live:
            self._live.update(self._panel(incidents, runs, finished), refresh=True)
        elif time.time() - self._said_at > _QUIET_SECONDS:
            self.say("waiting", f"{self.activity}; {finished:,} runs so far", style="dim")

    def conclude(self, incidents: Sequence[Incident]) -> None:
        """Print the final table."""
        self._console.print()
        if not incidents:
            self._console.print("No incident was opened.")
            return
        self._console.print(tables.summary(incidents, self._injected_at))
        self._console.print(
            "\nEach share is of bad runs. The holdout went without the cure, at the same time as the runs that had it. "
            "Cured counts from the fault, and judged from the cure.",
            style="dim",
        )

    def _print_stages(self, incident: Incident) -> None:
        key = incident.id
        failure = incident.failure
        verdict = incident.verdict
        if key not in self._stages_printed and failure in self._on:
            self._injected_at[key] = self._switched_on_at[failure]
        for stage in incident.stages[self._stages_printed.get(key, 0) :]:
            # The fault in hand needs no naming on every line.
            about = "" if failure == self._last_failure else f"{failure}: "
            self.say(stage.name, about + stage.summary, at=stage.at)
            self._last_failure = failure
        self._stages_printed[key] = len(incident.stages)
        if verdict and verdict != self._verdicts_printed.get(key):
            self._verdicts_printed[key] = verdict
            self.say("verdict", f"{failure}: {verdict}", style=tables.verdict_style(incident))

    def _panel(self, incidents: Sequence[Incident], runs: Sequence[RunSummary], finished: int) -> Panel:
        width = min(self._console.width, 100)
        parts: list[RenderableType] = [tables.traffic(runs, max(10, width - 30))]
        if self._rows:
            parts += ["", tables.fault_table(self._rows, self._on, incidents, keys=self._keys)]
        if incidents:
            parts += ["", Text(incidents[-1].failure, "bold"), tables.trial(incidents[-1])]
        hint = " · a number switches a fault · q quits" if self._keys else ""
        return Panel(
            Group(*parts),
            title=Text(self.activity, "bold"),
            title_align="left",
            subtitle=f"{format_duration(time.time() - self._began)} · {finished:,} runs{hint}",
            subtitle_align="right",
            border_style="dim",
            width=width,
        )
