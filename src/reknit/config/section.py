"""The base of every part of a configuration, and fields made from a cure's or a failure mode's options."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, HttpUrl, model_validator

from reknit.config.mistakes import Mistake, suggest
from reknit.cures import Option


class Section(BaseModel):
    """A part of the configuration. It is frozen, refuses unknown keys, and takes an empty value for the default."""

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


def fields_for(options: Iterable[Option]) -> dict[str, Any]:
    """The field definitions that `pydantic.create_model` takes, one for each option."""
    fields = {}
    for option in options:
        annotation = option.type
        if option.is_url:
            annotation = HttpUrl | None if option.default is None else HttpUrl
        if option.check:
            annotation = Annotated[annotation, AfterValidator(option.check)]
        bounds: dict[str, Any] = dict(option.bounds)
        fields[option.name] = (annotation, Field(option.default, **bounds))
    return fields
