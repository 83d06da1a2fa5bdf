// One turn of a Vercel AI agent for each of Node's OTLP exporters. Arguments: model URL, HTTP URL, gRPC address.
import { createOpenAI } from "@ai-sdk/openai";
import { OTLPTraceExporter as Grpc } from "@opentelemetry/exporter-trace-otlp-grpc";
import { OTLPTraceExporter as Json } from "@opentelemetry/exporter-trace-otlp-http";
import { OTLPTraceExporter as Protobuf } from "@opentelemetry/exporter-trace-otlp-proto";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const [baseURL, http, grpc] = process.argv.slice(2);
const exporters = {
  json: new Json({ url: `${http}/v1/traces`, compression: "gzip" }),
  protobuf: new Protobuf({ url: `${http}/v1/traces` }),
  grpc: new Grpc({ url: `http://${grpc}` }),
};

for (const [name, exporter] of Object.entries(exporters)) {
  const provider = new NodeTracerProvider({
    resource: resourceFromAttributes({ "service.name": name }),
    spanProcessors: [new BatchSpanProcessor(exporter)],
  });
  provider.register(); // for its context manager
  await generateText({
    model: createOpenAI({ baseURL, apiKey: "none" }).chat("gpt-4o"),
    prompt: "Find it.",
    tools: { search: tool({ inputSchema: z.object({}), execute: async () => ({ isError: true, content: [] }) }) },
    stopWhen: stepCountIs(3),
    experimental_telemetry: { isEnabled: true, functionId: "answer", tracer: provider.getTracer("ai") },
  });
  await provider.shutdown();
}
