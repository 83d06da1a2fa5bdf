"""The cures that a configuration can list, and their options."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    field_serializer,
    field_validator,
    model_validator,
)

from reknit.config.mistakes import Mistake, suggest

Mode = Literal["dry-run", "live"]

_UNITS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(sec|min|[smhd])\s*")


def seconds(value: object) -> float:
    """Read `90s`, `10m` or `1h30m`. A bare number is refused: nobody agrees on its unit."""
    text = str(value).strip().lower()
    if not text or _PART.sub("", text):
        raise ValueError(f"{value!r} is not a duration; write a number and a unit, such as 90s, 10m or 2h")
    return sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))


Duration = Annotated[float, BeforeValidator(seconds, json_schema_input_type=str), Field(gt=0, le=30 * 86400)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: object) -> object:
        # `policy:` with everything under it commented out is null in YAML.
        if isinstance(value, dict):
            cls._refuse_unknown(value, "key")
            return {key: item for key, item in value.items() if item is not None}
        return {} if value is None else value

    @classmethod
    def _refuse_unknown(cls, value: dict[str, Any], what: str) -> None:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value:
            if key not in known:
                raise Mistake((key,), f"unknown {what} {key!r}; {suggest(key, known)}")


class Options(Section):
    seconds: Duration | None = Field(default=None, alias="for")
    mode: Mode | None = None  # overrides the policy's, for this cure alone

    @field_serializer("seconds", when_used="json-unless-none")
    def _as_written(self, seconds: float) -> str:
        return f"{seconds:f}s"

    def params(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"seconds", "mode"})


class TrimContext(Options):
    max_tokens: int | None = Field(default=None, ge=64)  # None trims to a little under the measure's threshold


class SetKnob(Options):
    values: dict[str, bool | int | float | str] = Field(min_length=1)


class SwitchModel(Options):
    models: dict[str, str] = Field(min_length=1)


class LimitRuns(Options):
    max_steps: int | None = Field(default=None, ge=1)
    max_usd: float | None = Field(default=None, gt=0)


class RollBackPrompt(Options):
    prompts: dict[str, str] = {}  # empty goes back to the last version that measured healthy


class CallWebhook(Options):
    url: HttpUrl
    undo_url: HttpUrl | None = None  # None sends the undo to `url`
    token_env: str = "REKNIT_CURE_TOKEN"  # the variable that holds the bearer token


class CallPython(Options):
    handler: str
    options: dict[str, Any] = {}

    @field_validator("handler")
    @classmethod
    def _importable_name(cls, handler: str) -> str:
        if not re.fullmatch(r"[\w.]+:[\w.]+", handler):
            raise ValueError("write it as module:object, such as my_cures:restart")
        return handler


class Cure(Section):
    """One entry of a `cures` list: a name, or a name with its options."""

    break_circuit: Options | None = None
    trim_context: TrimContext | None = None
    set_knob: SetKnob | None = None
    switch_model: SwitchModel | None = None
    limit_runs: LimitRuns | None = None
    roll_back_prompt: RollBackPrompt | None = None
    require_approval: Options | None = None
    call_webhook: CallWebhook | None = None
    call_python: CallPython | None = None
    page: Options | None = None

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: object) -> object:
        value = {value: {}} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        # `- break_circuit:` with `for: 10m` on the next line, but indented no further than the name.
        for key in list(value)[1:]:
            if key not in cls.model_fields:
                raise Mistake((key,), f"indent {key!r} further, so that it is under the cure's name")
        cls._refuse_unknown(value, "cure")
        return {name: {} if options is None else options for name, options in value.items()}

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("each entry names one cure; start a new entry with '- ' for the next")
        return self

    @property
    def name(self) -> str:
        return next(iter(self.model_fields_set))

    @property
    def options(self) -> Options:
        options: Options = getattr(self, self.name)
        return options
