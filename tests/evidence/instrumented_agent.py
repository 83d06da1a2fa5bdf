"""Makes one model call under real instrumentors, and exports it with a real exporter.

Arguments: the model's URL, the supervisor's HTTP URL and gRPC address, then scenarios such as `genai+openllmetry/grpc`.
Each scenario is a service of that name.
"""

import logging
import sys
from importlib import import_module

import openai
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

INSTRUMENTORS = {
    "genai": "opentelemetry.instrumentation.openai_v2",
    "openllmetry": "opentelemetry.instrumentation.openai",
    "openinference": "openinference.instrumentation.openai",
}
model_url, http, grpc, *scenarios = sys.argv[1:]
client = openai.OpenAI(base_url=model_url, api_key="none")


def ask():
    client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Hello"}])


def exporter(transport, signal, module, name):
    kind = getattr(import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}"), name)
    return kind(endpoint=grpc, insecure=True) if transport == "grpc" else kind(endpoint=f"{http}/v1/{signal}")


def instrument(names, **providers):
    instrumentors = [import_module(INSTRUMENTORS[name]).OpenAIInstrumentor() for name in names]
    for instrumentor in instrumentors:
        instrumentor.instrument(**providers)
    return instrumentors


def without_the_guard(scenario, names, transport):
    from opentelemetry.sdk.logs import LoggerProvider
    from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

    resource = Resource.create({"service.name": scenario})
    traces, logs = TracerProvider(resource=resource), LoggerProvider(resource=resource)
    traces.add_span_processor(BatchSpanProcessor(exporter(transport, "traces", "trace_exporter", "OTLPSpanExporter")))
    logs.add_log_record_processor(
        BatchLogRecordProcessor(exporter(transport, "logs", "log_exporter", "OTLPLogExporter"))
    )
    reader = PeriodicExportingMetricReader(exporter(transport, "metrics", "metric_exporter", "OTLPMetricExporter"))
    metrics = MeterProvider([reader], resource)
    instrumentors = instrument(names, tracer_provider=traces)
    with traces.get_tracer("app").start_as_current_span("answer"):
        ask()
        logs.get_logger("app").emit(body="answered")
        metrics.get_meter("app").create_counter("answers").add(1)
    for instrumentor in reversed(instrumentors):
        instrumentor.uninstrument()
    for provider in (traces, logs, metrics):
        provider.shutdown()


def with_the_guard(scenario, names):
    import reknit

    traces = TracerProvider(resource=Resource.create({"service.name": scenario}))
    traces.add_span_processor(BatchSpanProcessor(exporter("http", "traces", "trace_exporter", "OTLPSpanExporter")))
    trace.set_tracer_provider(traces)
    reknit.init(service=scenario)
    instrument(names)
    with reknit.run("answer"):
        ask()


logging.basicConfig()
for scenario in scenarios:
    names, _, transport = scenario.partition("/")
    if transport == "guard":
        with_the_guard(scenario, names.split("+"))
    else:
        without_the_guard(scenario, names.split("+"), transport)
