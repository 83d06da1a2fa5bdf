"""The gateway's own figures, for Prometheus."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from reknit.gateway.services import GuardedServices
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names


class Spending:
    """What each service's model calls have used, from their spans."""

    def __init__(self) -> None:
        self.calls = Counter[str]()
        self.tokens = Counter[str]()
        self.unpriced = Counter[str]()  # calls whose cost is unknown
        self.usd: dict[str, float] = {}

    def add(self, service: str, span: LiveSpan) -> None:
        """Count a span, if it is a model call that the gateway did not refuse."""
        attributes = span.attributes
        was_refused = attributes.get(names.BLAMELESS) == "guard" and names.INPUT_TOKENS not in attributes
        if attributes.get(names.KIND) != names.MODEL_CALL or was_refused:
            return
        self.calls[service] += 1
        self.tokens[service] += attributes.get(names.INPUT_TOKENS, 0) + attributes.get(names.OUTPUT_TOKENS, 0)
        self.unpriced[service] += names.COST not in attributes
        self.usd[service] = self.usd.get(service, 0.0) + attributes.get(names.COST, 0.0)


class GatewayMetrics(Collector):
    """Counts responses, and writes all figures out when they are asked for."""

    def __init__(self, services: GuardedServices, spending: Spending) -> None:
        self.responses = Counter[tuple[str, str, int]]()  # by service, provider and status
        self.refusals = Counter[str]()  # by code
        self.last_refusals: dict[str, str] = {}
        self.open_requests = 0
        self.count_connections: Callable[[], int] = int
        self._services = services
        self._spending = spending
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        """All figures, in Prometheus's text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """The gateway's own figures."""
        labels = ["service", "provider", "status"]
        responses = CounterMetricFamily("reknit_gateway_responses", "Responses; 499 if the client left.", labels=labels)
        for (service, provider, status), count in self.responses.items():
            responses.add_metric([service, provider, str(status)], count)
        yield responses
        spending = self._spending
        for name, about, label, counts in (
            ("refusals", "Errors that the gateway itself answered with.", "code", self.refusals),
            ("tokens", "Input and output tokens.", "service", spending.tokens),
            ("cost_usd", "Dollars, for the calls whose cost is known.", "service", spending.usd),
            ("unpriced_calls", "Model calls whose cost is unknown.", "service", spending.unpriced),
        ):
            family = CounterMetricFamily(f"reknit_gateway_{name}", about, labels=[label])
            for key, value in counts.items():
                family.add_metric([key], value)
            yield family
        yield GaugeMetricFamily("reknit_gateway_open_requests", "Requests under way.", self.open_requests)
        yield GaugeMetricFamily("reknit_gateway_connections", "Clients' connections.", self.count_connections())
        runs = GaugeMetricFamily("reknit_gateway_open_runs", "Runs under way.", labels=["service"])
        leases = GaugeMetricFamily("reknit_gateway_leases", "Cures in force.", labels=["service"])
        for name, one in self._services.ready.items():
            runs.add_metric([name], len(one.guard.open_runs))
            leases.add_metric([name], len(one.guard.leases.current()))
        yield runs
        yield leases
