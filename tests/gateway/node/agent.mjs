// An agent on the Vercel AI SDK or the Agents SDK, with nothing of Reknit: OPENAI_BASE_URL says where its provider is.
// For each line of its input, it answers so many users, ten at once, and prints how many were served.
import { createInterface } from "node:readline";
import { z } from "zod";

const search = { description: "Search", execute: async () => "Found it." };
const schema = z.object({ q: z.string() });

const agents = {
  async vercel() {
    const { generateText, streamText, stepCountIs, tool } = await import("ai");
    const { openai } = await import("@ai-sdk/openai");
    const tools = { search: tool({ ...search, inputSchema: schema }) };
    return async (turn) => {
      const model = turn % 2 ? openai("gpt-4o") : openai.chat("gpt-4o");
      const options = { model, tools, prompt: "Hello", stopWhen: stepCountIs(5), maxRetries: 0, onError() {} };
      return turn % 4 < 2 ? (await generateText(options)).text : await streamText(options).text;
    };
  },
  async agents() {
    const { Agent, run, setTracingDisabled, tool } = await import("@openai/agents");
    setTracingDisabled(true);
    const tools = [tool({ ...search, name: "search", parameters: schema })];
    const agent = new Agent({ name: "support", model: "gpt-4o", tools });
    return async (turn) => {
      const result = await run(agent, "Hello", { stream: turn % 2 === 1 });
      if (turn % 2) for await (const _ of result);
      return result.finalOutput;
    };
  },
};

const answer = await agents[process.argv[2]]();
let turn = 0;
for await (const line of createInterface({ input: process.stdin })) {
  let served = 0;
  for (let left = Number(line); left > 0; left -= 10) {
    const answers = await Promise.allSettled(Array.from({ length: Math.min(left, 10) }, () => answer(turn++)));
    served += answers.filter((one) => one.value === "All done.").length;
  }
  console.log(served);
}
