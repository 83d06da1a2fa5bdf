"""The form that starts a fork. Its fields are read as `reknit rewind` reads its options."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import HTTPException
from pydantic import BaseModel

from reknit.rewind.jobs import Job
from reknit.server.api.rewind import ForkRequest
from reknit.server.console import forms


class ForkForm(BaseModel):
    """What a person typed."""

    graph: str
    id: str
    before: str
    model: str = ""
    prompts: str = ""
    knobs: str = ""
    state: str = ""
    answers: str = ""
    only_node: bool = False

    def request(self) -> ForkRequest:
        """The API's request. Raises a 422 for a mistake."""
        is_one_for_another = "=" in self.model
        change = {
            "model": None if is_one_for_another else self.model.strip() or None,
            "models": forms.settings("Model", self.model) if is_one_for_another else {},
            "prompts": forms.settings("Prompts", self.prompts),
            "knobs": {name: _knob(name, text) for name, text in forms.settings("Knobs", self.knobs).items()},
            # It stays text here: only the graph knows whether `10001` is for a key of text or of numbers.
            "state": forms.settings("State", self.state),
        }
        answers = [forms.value(line.strip()) for line in self.answers.split("\n") if line.strip()]
        asked = {"id": self.id, "before": self.before, "only_node": self.only_node}
        return forms.checked(ForkRequest, {**asked, "change": change, "answers": answers})


def fields_of(job: Job) -> dict[str, str]:
    """The form's fields for a fork like this one."""
    if job.change is None or job.before is None:
        return {}
    return {
        "before": job.before,
        "model": job.change.model or _lines(job.change.models),
        "prompts": _lines(job.change.prompts),
        "knobs": _lines({name: _as_typed(value) for name, value in job.change.knobs.items()}),
        "state": _lines(job.change.state),
        "answers": "\n".join(map(_as_typed, job.answers)),
        "only_node": "true" if job.only_node else "",
    }


def _knob(name: str, text: str) -> Any:
    value = forms.value(text)
    if not isinstance(value, bool | int | float | str):
        raise HTTPException(422, f"Knobs: {name} takes a number, true, false or text. Put text in double quotes.")
    return value


def _lines(values: Mapping[str, Any]) -> str:
    return "\n".join(
        f"{name}={value if isinstance(value, str) else _as_typed(value)}" for name, value in values.items()
    )


def _as_typed(value: Any) -> str:
    """Text that `forms.value` reads as this value."""
    is_a_word = isinstance(value, str) and value[:1].isalpha() and value.isprintable() and forms.value(value) == value
    return str(value) if is_a_word else json.dumps(value, ensure_ascii=False)
