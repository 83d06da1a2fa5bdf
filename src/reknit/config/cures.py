"""The cures that a configuration can list, and their options."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, create_model, field_serializer, model_validator

from reknit.config.mistakes import Mistake
from reknit.config.section import Section, fields_for
from reknit.config.units import Duration
from reknit.cures import CURES, Cure

Mode = Literal["dry-run", "live"]


class CureOptions(Section):
    """The options that every cure takes. A cure's own are added from its record."""

    seconds: Duration | None = Field(default=None, alias="for")
    mode: Mode | None = None  # overrides the policy's, for this cure alone

    @field_serializer("seconds", when_used="json-unless-none")
    def _as_written(self, seconds: float) -> str:
        return f"{seconds:f}s"

    def params(self) -> dict[str, Any]:
        """The cure's own options, as JSON."""
        return self.model_dump(mode="json", exclude={"seconds", "mode"})


def _options_model(cure: Cure) -> type[CureOptions]:
    if not cure.options:
        return CureOptions
    return create_model(f"{type(cure).__name__}Options", __base__=CureOptions, **fields_for(cure.options))


if TYPE_CHECKING:
    _EveryCure = Section
else:
    _EveryCure = create_model(
        "_EveryCure", __base__=Section, **{name: (_options_model(cure) | None, None) for name, cure in CURES.items()}
    )


class CureEntry(_EveryCure):
    """One entry of a `cures` list: a name, or a name with its options."""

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
        """The name of its cure."""
        return next(iter(self.model_fields_set))

    @property
    def cure(self) -> Cure:
        """The record of the cure that it names."""
        return CURES[self.name]

    @property
    def options(self) -> CureOptions:
        """Its options, with the defaults filled in."""
        options: CureOptions = getattr(self, self.name)
        return options
