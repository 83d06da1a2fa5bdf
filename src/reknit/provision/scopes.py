"""Which definition of each measure holds for which services."""

from collections.abc import Iterator
from dataclasses import dataclass

from reknit.config.model import Config, Rules
from reknit.evidence.signoz.filters import Filter, Signal, both, negated, of_service
from reknit.measures.definitions import Measure
from reknit.protocol.records import Scope


@dataclass(frozen=True, slots=True)
class Scoped:
    """A measure with a fixed threshold, and the services that it holds for."""

    measure: Measure
    where: Filter
    service: str | None = None  # None is every service that has no definition of its own


def rules_of(config: Config, service: str) -> Rules:
    """What holds for a service that the configuration names."""
    return config.rules(Scope(service, config.services[service].environment or ""))


def where_is(config: Config, service: str, signal: Signal = "traces") -> Filter:
    """A filter for the records of a service that the configuration names."""
    return of_service(service, config.services[service].environment, signal)


def scoped_measures(config: Config) -> Iterator[Scoped]:
    """The top level's measures, and then each that a service defines otherwise."""
    general = config.rules().measures
    own = {service: rules_of(config, service).measures for service in config.services}
    for measure in general:
        others = (service for service, measures in own.items() if measure not in measures)
        yield Scoped(_fixed(measure), both(*(negated(where_is(config, one, measure.signal)) for one in others)))
    for service, measures in own.items():
        for measure in measures:
            if measure not in general:
                yield Scoped(_fixed(measure), where_is(config, service, measure.signal), service)


def in_words(measure: Measure) -> str:
    """What makes a measure's event bad, for a panel's title."""
    size = f" ({measure.size.setting}: {measure.threshold:g})" if measure.size and measure.threshold else ""
    return f"{measure.noun}{size}"


def _fixed(measure: Measure) -> Measure:
    """The supervisor learns a threshold unless it is configured. SigNoz cannot, so it gets a wide backstop."""
    return measure.at(measure.threshold or measure.size.backstop) if measure.size else measure
