// The chat. A draft goes into the page as text. The server makes the finished turn's HTML, and escapes all of it.

import { localise } from "./times.js";

const form = document.getElementById("ask");
const { question, csrf, conversation } = form.elements;
const send = form.querySelector("button");

const copyOf = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

function addNotice(turn, text) {
  const notice = turn.querySelector(".notices").appendChild(copyOf("notice"));
  notice.querySelector("p").textContent = text;
}

function addTool(turn, { name, arguments: given, failed }) {
  const item = turn.querySelector(".tools").appendChild(document.createElement("li"));
  item.textContent = `${name}${given === "{}" ? "" : ` ${given.slice(0, 120)}`}${failed ? " (failed)" : ""}`;
}

function showDraft(turn, { type, text, tool }) {
  const body = turn.querySelector(".answer");
  if (type === "text") body.append(text);
  else body.replaceChildren(); // a tool or a notice voids what came before
  if (type === "tool") addTool(turn, tool);
  if (type === "notice") addNotice(turn, text);
}

function showAnswer(draft, { html, address }) {
  const turn = new DOMParser().parseFromString(html, "text/html").querySelector(".turn");
  localise(turn);
  draft.replaceWith(turn);
  turn.scrollIntoView({ block: "start" });
  if (address) history.replaceState(null, "", address);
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
  const body = new URLSearchParams({ csrf: csrf.value, conversation: conversation.value, question: asked });
  const reply = await fetch(form.action, { method: "POST", body });
  if (reply.redirected || !reply.ok) throw new Error("it refused the question; reload the page");
  for await (const event of events(reply)) {
    if (event.type === "answer") return showAnswer(turn, event);
    showDraft(turn, event);
    turn.scrollIntoView({ block: "start" });
  }
  throw new Error("the answer was cut short");
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const asked = question.value.trim();
  if (!asked || send.disabled) return;
  const turn = document.getElementById("turns").appendChild(copyOf("turn"));
  turn.querySelector(".question").textContent = asked;
  document.getElementById("starters").hidden = true;
  document.getElementById("new").hidden = false;
  send.disabled = true;
  question.value = "";
  question.focus();
  turn.scrollIntoView({ block: "start" });
  await ask(turn, asked).catch((error) => {
    addNotice(turn, `The supervisor gave no answer: ${error.message}.`);
    turn.ariaBusy = false;
    question.value ||= asked; // so that it can be sent again
  });
  send.disabled = false;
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

document.querySelector(".turn:last-child")?.scrollIntoView({ block: "start" });
