"""The rules and dashboards as files. No server is asked, and no secret is read."""

import json
from pathlib import Path
from typing import Literal

import msgspec

from reknit.config.model import Config
from reknit.config.signoz import SigNoz
from reknit.provision import terraform
from reknit.provision.dashboards import dashboards
from reknit.provision.rules import rules

Format = Literal["json", "terraform"]


def files(config: Config, form: Format) -> dict[str, str]:
    """The text of each file of an export, by path."""
    settings = config.signoz or SigNoz()
    owner = f"{settings.name}-export"
    made = {
        "rule": {rule["alert"]: rule for rule in rules(config, settings, owner)},
        "dashboard": {dashboard["name"]: dashboard for dashboard in dashboards(config, settings, owner)},
    }
    if form == "terraform":
        return {"provider.tf": terraform.PROVIDER} | {
            f"{kind}s.tf": "\n".join(terraform.resource(kind, name, body) for name, body in bodies.items())
            for kind, bodies in made.items()
        }
    return {
        f"{kind}s/{name}.json": msgspec.json.format(json.dumps(body)) + "\n"  # json indents slowly
        for kind, bodies in made.items()
        for name, body in bodies.items()
    }


def export(config: Config, form: Format, folder: Path) -> tuple[list[Path], list[Path]]:
    """Write the files to a folder.

    What was written, and the rules of an earlier export that the configuration no longer has.
    """
    written = {folder / name: text for name, text in files(config, form).items()}
    for path, text in written.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    earlier = folder.glob(f"rules/{(config.signoz or SigNoz()).name}-*.json") if form == "json" else ()
    return list(written), sorted(set(earlier) - written.keys())
