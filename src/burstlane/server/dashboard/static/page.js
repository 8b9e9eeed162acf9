// Keeps a page that the server has drawn up to date. Logs are only ever set as text.
"use strict";

const EVERY_MS = 2000;
const LOG_BYTES = 200_000;
const root = document.documentElement;
const byId = (id) => document.getElementById(id);

if (localStorage.theme) root.dataset.theme = localStorage.theme;

function say(trouble) {
  byId("trouble").textContent = trouble;
  byId("trouble").hidden = !trouble;
}

async function ask(url, options) {
  const reply = await fetch(url, { ...options, signal: AbortSignal.timeout(30_000) }).catch(() => {
    throw new Error("The server does not answer. What you see may be out of date.");
  });
  if (reply.status === 401) throw new Error("Your sign-in has ended. Reload the page.");
  if (!reply.ok) {
    const body = await reply.json().catch(() => ({}));
    throw new Error(body.error ?? `The server answered ${reply.status}.`);
  }
  return reply;
}

function change(method, url) {
  const token = document.querySelector("meta[name=csrf-token]").content;
  return ask(url, { method, headers: { "X-CSRF-Token": token } });
}

function isSelected(part) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(part, true);
}

// Replacing a part must not lose the reader's focus, or how far a table is scrolled.
function replace(part, fresh) {
  const focusable = () => [...part.querySelectorAll("a, button, [tabindex]")];
  const identity = (element) => element.id || element.getAttribute("href") || element.ariaLabel;
  const focused = part.contains(document.activeElement) && identity(document.activeElement);
  const twins = () => focusable().filter((element) => identity(element) === focused);
  const which = twins().indexOf(document.activeElement);
  const scrolled = [...part.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  part.replaceChildren(...fresh.childNodes);
  part.querySelectorAll(".scroll").forEach((box, index) => (box.scrollLeft = scrolled[index] ?? 0));
  if (focused) (twins()[which] ?? twins()[0])?.focus({ preventScroll: true });
}

async function refreshParts() {
  const text = await (await ask(location.href)).text();
  const page = new DOMParser().parseFromString(text, "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && fresh.innerHTML !== part.innerHTML && !isSelected(part)) replace(part, fresh);
  }
}

const log = { stream: null, chosen: false };

function listStreams(names) {
  const select = byId("stream");
  if (select.length !== names.length) {
    const options = names.map((name) => {
      const [task, attempt, rank] = name.split(".");
      return new Option(`task ${task}, attempt ${attempt}, node ${rank}`, name);
    });
    select.replaceChildren(...options);
    select.value = log.chosen ? log.stream : names.findLast((name) => name.endsWith(".0"));
    select.parentElement.hidden = names.length < 2;
  }
  return select.value;
}

function asOnATerminal(text) {
  const lines = text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split(/\r?\n/);
  return lines.map((line) => line.split("\r").findLast((it) => it) ?? "").join("\n");
}

async function refreshLog() {
  const url = `/v1/workloads/${encodeURIComponent(byId("logs").dataset.workload)}/logs`;
  const sizes = await (await ask(url)).json();
  const names = Object.keys(sizes).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const stream = listStreams(names);
  const screen = byId("log");
  if (!stream || isSelected(screen)) return;
  const first = Math.max(sizes[stream] - LOG_BYTES, 0);
  if (stream !== log.stream || log.offset < first) {
    Object.assign(log, { stream, offset: first, text: "", decoder: new TextDecoder() });
  } else if (log.offset >= sizes[stream]) {
    return;
  }
  const bytes = await (await ask(`${url}/${stream}?offset=${log.offset}`)).arrayBuffer();
  const follows = !log.text || screen.scrollHeight - screen.scrollTop < screen.clientHeight + 30;
  log.offset += bytes.byteLength;
  log.text = (log.text + log.decoder.decode(bytes, { stream: true })).slice(-LOG_BYTES);
  screen.textContent = asOnATerminal(log.text);
  if (follows) screen.scrollTop = screen.scrollHeight;
}

// One at a time, so that no piece of a log is fetched twice.
let turns = Promise.resolve();

function refresh({ parts }) {
  turns = turns.then(async () => {
    if (parts) await refreshParts();
    if (byId("logs")) await refreshLog();
    say("");
  }).catch((error) => say(error.message));
  return turns;
}

async function keepUpToDate() {
  const began = performance.now();
  if (!document.hidden && byId("pause").ariaPressed !== "true") await refresh({ parts: true });
  // A slow server is asked less often.
  setTimeout(keepUpToDate, Math.max(EVERY_MS, 10 * Math.min(performance.now() - began, 2000)));
}

const BUTTONS = {
  theme() {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    localStorage.theme = root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  },
  pause(button) {
    button.ariaPressed = String(button.ariaPressed !== "true");
  },
  async "sign-out"() {
    await change("DELETE", "/v1/session");
    location.assign("/");
  },
  async cancel({ dataset }) {
    if (!confirm(`Cancel ${dataset.name}? It can't be resumed from here.`)) return;
    await change("POST", `/v1/workloads/${encodeURIComponent(dataset.workload)}/cancel`);
    await refresh({ parts: true });
  },
};

document.addEventListener("click", async ({ target }) => {
  try {
    if (target.matches("button[id]")) await BUTTONS[target.id](target);
  } catch (error) {
    say(error.message);
  }
});

document.addEventListener("DOMContentLoaded", () => {
  byId("stream")?.addEventListener("change", () => {
    log.chosen = true;
    refresh({ parts: false });
  });
  if (!byId("pause")) return;
  refresh({ parts: false });
  setTimeout(keepUpToDate, EVERY_MS);
});
