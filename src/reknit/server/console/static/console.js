// Live updates, forms, the theme, the keyboard, and signing in by a link.

import { morph } from "./morph.js";
import { localise } from "./times.js";

const EVERY = 2000;
const UPDATE_TIMEOUT = 10_000;
const STEER_TIMEOUT = 30_000;
const HOLD = 3000; // for how long after the pointer or a key has moved that rows stay put
const STATES = { live: "Live", paused: "Paused", lost: "Not updating" };

let paused = false;
let lost = false; // the supervisor did not answer the last request
let latest = 0; // an answer to an earlier request is dropped
let steering = 0; // requests that a person made, which an update must not overtake
let leaving = false; // a form has been sent, and a second click must send the very same one
let movedAt = -Infinity; // when the person last moved the pointer or pressed a key

function showState() {
  const button = document.getElementById("live");
  const state = paused ? "paused" : lost ? "lost" : hasSelection() ? "paused" : "live";
  if (!button || button.dataset.state === state) return;
  button.dataset.state = state;
  button.lastElementChild.textContent = STATES[state];
}

// An update would undo a selection, so there is none while someone copies text.
function hasSelection() {
  return !getSelection().isCollapsed;
}

async function load(url, options, timeout) {
  const mine = ++latest;
  const reply = await fetch(url, { ...options, signal: AbortSignal.timeout(timeout) });
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (mine !== latest) return;
  if (new URL(reply.url).pathname === "/sign-in") return location.reload();
  if (!reply.ok && !options.method) throw new Error(reply.statusText);
  if (!steering && (paused || hasSelection())) return;
  if (options.method && reply.redirected) history.replaceState(null, "", reply.url);
  localise(fresh);
  const app = fresh.getElementById("app");
  // Rows stay put while someone is about to choose one, but not under a pointer that was only left there.
  const choosing = !steering && performance.now() - movedAt < HOLD;
  const held = choosing ? document.querySelector("[data-hold]:hover, [data-hold]:has(:focus-visible)") : null;
  held?.setAttribute("data-keep", "");
  morph(document.getElementById("app"), app);
  held?.removeAttribute("data-keep");
  document.dispatchEvent(new Event("updated"));
}

async function steer(url, options = {}) {
  steering++;
  try {
    await load(url, options, STEER_TIMEOUT);
    resetChoices();
  } catch {
    location.reload(); // which shows what is wrong
  } finally {
    steering--;
  }
}

async function keepLive() {
  if (document.querySelector("[data-live]") && !paused && !document.hidden && !steering && !leaving) {
    lost = await load(location.href, {}, UPDATE_TIMEOUT).then(
      () => false,
      () => true,
    );
    showState();
  }
  setTimeout(keepLive, EVERY);
}

// A filter shows what the figures beside it are of, whatever was chosen in it before.
function resetChoices() {
  for (const choice of document.querySelectorAll("[data-submit]")) {
    choice.selectedIndex = Math.max(0, [...choice.options].findIndex((option) => option.defaultSelected));
  }
}

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.dataset.theme = dark ? "light" : "dark"));
  document.dispatchEvent(new Event("updated"));
}

function signInByLink() {
  const form = document.getElementById("sign-in");
  if (!form || !location.hash) return;
  form.elements.code.value = location.hash.slice(1);
  history.replaceState(null, "", location.pathname + location.search);
  form.submit();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-soft]");
  const button = event.target.closest("button");
  if (event.detail > 1 && (button?.form?.method === "post" || button?.popoverTargetElement)) {
    // The first click may have put another button here by now, such as Resume in the place of Pause.
    event.preventDefault();
  } else if (link && !(event.metaKey || event.ctrlKey || event.shiftKey)) {
    event.preventDefault();
    history.pushState(null, "", link.href);
    steer(link.href);
  } else if (event.target.closest("#live")) {
    paused = !paused;
    showState();
  } else if (event.target.closest("[data-theme-switch]")) {
    switchTheme();
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.matches("[data-soft]")) {
    event.preventDefault();
    steer(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
  } else if (form.method === "post" && !event.defaultPrevented) {
    leaving = true;
    latest++;
    setTimeout(() => (leaving = false), UPDATE_TIMEOUT); // the person may have stopped the browser
  }
});

// A choice made with the pointer is final. The keyboard goes through the choices, and Enter sends one.
let choosingByKey = false;
document.addEventListener("pointerdown", () => (choosingByKey = false));
document.addEventListener("change", (event) => {
  if (event.target.matches("[data-submit]") && !choosingByKey) event.target.form.submit();
});
document.addEventListener("keydown", (event) => {
  if (!event.target.matches("[data-submit]")) return;
  choosingByKey = event.key !== "Enter";
  if (event.key !== "Enter") return;
  event.preventDefault();
  event.target.form.submit();
});
document.addEventListener("keyup", () => (choosingByKey = false));
document.addEventListener("selectionchange", showState);
for (const name of ["pointermove", "pointerdown", "keydown"]) {
  document.addEventListener(name, (event) => (movedAt = event.timeStamp));
}

document.addEventListener("keydown", (event) => {
  if (event.metaKey || event.ctrlKey || event.altKey || event.target.matches("input, textarea, select")) return;
  const search = document.querySelector("input[type=search]");
  const move = { j: 1, k: -1 }[event.key];
  if (event.key === "/" && search) {
    event.preventDefault();
    search.focus();
  } else if (move) {
    const links = [...document.querySelectorAll(".linked:not([hidden]) a")];
    links[Math.max(0, links.indexOf(document.activeElement) + move)]?.focus();
  }
});

addEventListener("popstate", () => document.getElementById("app") && steer(location.href));
addEventListener("hashchange", signInByLink);
addEventListener("pageshow", (event) => {
  leaving = false;
  if (event.persisted) document.querySelectorAll("form.filters").forEach((form) => form.reset());
});

signInByLink();
localise(document);
document.querySelector(".side [aria-current]")?.parentElement.scrollTo({
  left: document.querySelector(".side [aria-current]").offsetLeft - innerWidth / 2,
});
setTimeout(keepLive, EVERY);
