// Reknit's plan check from Node, with no dependency. The agent and its flights are scripted.
//
//   REKNIT_AGENT_TOKEN=$(cat ~/.reknit/tokens/agent) node book-flight.mjs [--ask]
import { randomUUID } from "node:crypto";

const url = process.env.REKNIT_URL ?? "http://127.0.0.1:7318";

async function post(path, body) {
  const response = await fetch(`${url}/api/v1/${path}`, {
    method: "POST",
    headers: { Authorization: `Bearer ${process.env.REKNIT_AGENT_TOKEN}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });
  if (!response.ok) throw new Error(`Reknit answered ${response.status}: ${await response.text()}`);
  return response.json();
}

class PlanViolation extends Error {}

// A write that threw may have happened, unless no connection was made, the server refused it, or its tool says so.
function mayHaveHappened(error, notDoneOn) {
  const unconnected = ["ECONNREFUSED", "ENOTFOUND", "UND_ERR_CONNECT_TIMEOUT"].includes(error.cause?.code ?? error.code);
  const refused = error.status >= 400 && error.status < 499;
  return !unconnected && !refused && !notDoneOn.some((kind) => error instanceof kind);
}

// One for each run. Await each call before the next, since each needs the progress that the last one left.
class PlannedRun {
  progress = null;

  constructor(service, plan) {
    Object.assign(this, { service, plan });
  }

  // If the check cannot be made, this throws, and the tool does not run.
  // `notDoneOn` lists the classes of error which mean that nothing was written.
  async call(tool, args, perform, { notDoneOn = [] } = {}) {
    const judged = await post("plans/check", { plan: this.plan, progress: this.progress, tool, arguments: args });
    this.progress = judged.next.failed;
    const allowed = judged.action === "continue" || (judged.action === "ask" && (await this.ask(tool, args, judged)));
    if (!allowed) throw new PlanViolation(judged.explanation);
    try {
      const result = await perform(args);
      this.progress = judged.next.succeeded;
      return result;
    } catch (error) {
      if (mayHaveHappened(error, notDoneOn)) this.progress = judged.next.unknown;
      throw error;
    }
  }

  async ask(tool, args, { explanation, score }) {
    const question = { id: randomUUID(), service: this.service, tool, arguments: args, explanation, score };
    console.log(`Waiting for: reknit approvals approve ${question.id}`);
    let approval;
    do approval = await post("approvals?wait=20", question);
    while (approval.state === "pending");
    if (approval.state !== "approved") return false;
    await post(`approvals/${question.id}/use`, { claim: randomUUID() });
    return true;
  }
}

const run = new PlannedRun("travel-node", {
  goal: "Book a flight under $400",
  steps: [{ tool: "book_flight", times: 1, require: "args.price <= 400" }],
  ask: process.argv.includes("--ask"),
});

for (const flight of [{ flight: "TP 1351", price: 1200 }, { flight: "FR 8342", price: 320 }]) {
  try {
    await run.call("book_flight", flight, async (args) => console.log(`Booked ${args.flight} for $${args.price}`));
    break;
  } catch (error) {
    if (!(error instanceof PlanViolation)) throw error;
    console.log(`Refused: ${error.message}`);
  }
}
