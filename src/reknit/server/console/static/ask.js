// The chat. Whatever a model writes goes into the page as text; only the ids that tools returned become links.

const form = document.getElementById("ask");
const { question } = form.elements;
const send = form.querySelector("button");
const earlier = [];

const copyOf = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

function addNotice(turn, text) {
  const notice = turn.querySelector(".notices").appendChild(copyOf("notice"));
  notice.querySelector("p").textContent = text;
}

function addTool(turn, { name, arguments: given, failed }) {
  const item = turn.querySelector(".tools").appendChild(document.createElement("li"));
  item.textContent = `${name}${given === "{}" ? "" : ` ${given.slice(0, 120)}`}${failed ? " (failed)" : ""}`;
}

// In a new tab, since the conversation lives only in this one.
function linked(text, cited) {
  return text.split(/\b([0-9a-f]{6,})\b/i).map((part, index) => {
    const id = index % 2 && cited.find((one) => one.startsWith(part.toLowerCase()));
    return id ? Object.assign(document.createElement("a"), { href: `/open/${encodeURIComponent(id)}`, textContent: part, target: "_blank" }) : part;
  });
}

function show(turn, { type, text, tool, answer }) {
  const body = turn.querySelector(".answer");
  if (type === "text") return body.append(text);
  body.replaceChildren(); // what came before was a draft
  if (type === "tool") return addTool(turn, tool);
  if (type === "notice") return addNotice(turn, text);
  for (const list of turn.querySelectorAll(".tools, .notices")) list.replaceChildren();
  for (const used of answer.tools) addTool(turn, used);
  for (const notice of answer.notices) addNotice(turn, notice);
  if (answer.unverified.length) addNotice(turn, `No tool returned these, so check them: ${answer.unverified.join(", ")}`);
  body.append(...linked(answer.text, answer.cited));
  if (answer.model) turn.querySelector(".footnote").textContent = `${answer.model} · ${answer.tokens.toLocaleString()} tokens`;
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const whole = (rest + piece.value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) yield JSON.parse(event.slice("data: ".length));
  }
}

async function ask(turn, asked) {
  const body = new URLSearchParams({ csrf: form.elements.csrf.value, question: asked, history: JSON.stringify(earlier.slice(-10)) });
  const reply = await fetch(form.action, { method: "POST", body });
  if (reply.redirected || !reply.ok) throw new Error("it refused the question; reload the page");
  for await (const event of events(reply)) {
    show(turn, event);
    form.scrollIntoView({ block: "nearest" });
    if (event.type === "answer") return earlier.push({ question: asked, answer: event.answer.text.slice(0, 20_000) });
  }
  throw new Error("the answer was cut short");
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const asked = question.value.trim();
  if (!asked || send.disabled) return;
  const turn = document.getElementById("turns").appendChild(copyOf("turn"));
  turn.querySelector(".question").textContent = asked;
  document.getElementById("starters").hidden = send.disabled = true;
  question.value = "";
  question.focus();
  await ask(turn, asked).catch((error) => addNotice(turn, `The supervisor gave no answer: ${error.message}.`));
  turn.ariaBusy = send.disabled = false;
});

question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

document.getElementById("starters").addEventListener("click", (event) => {
  if (!event.target.matches("button")) return;
  question.value = event.target.textContent;
  form.requestSubmit();
});
