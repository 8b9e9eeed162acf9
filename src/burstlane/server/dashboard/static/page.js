// Keeps a page that the server has drawn up to date. Logs are only ever set as text.
"use strict";

const EVERY_MS = 2000;
const LOG_BYTES = 200_000;
const root = document.documentElement;
const byId = (id) => document.getElementById(id);

if (localStorage.theme) root.dataset.theme = localStorage.theme;

function show(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
  byId(id).hidden = !text;
}

// What a person did has failed. Unlike trouble with the refresh, this stays until they have seen it.
function showFailure(text) {
  byId("failure-text").textContent = text;
  byId("failure").hidden = !text;
}

async function ask(url, options) {
  const reply = await fetch(url, { ...options, signal: AbortSignal.timeout(30_000) }).catch(() => {
    throw new Error("The server does not answer. What you see may be out of date.");
  });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  const hasEnded = reply.status === 401 && byId("pause");
  const words = hasEnded ? "Your sign-in has ended. Reload the page to sign in." : body.error;
  throw Object.assign(new Error(words ?? `The server answered ${reply.status}.`), { status: reply.status });
}

// Another tab may have signed in anew since this page was drawn, so its token is asked for afresh.
async function change(method, url, body) {
  const session = await (await ask("/v1/session")).json();
  const headers = { "X-CSRF-Token": session.csrf_token, "Content-Type": "application/json" };
  return (await ask(url, { method, headers, body: body && JSON.stringify(body) })).json();
}

function isSelected(part) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(part);
}

// A click needs the press and the release to land on one element, so nothing changes between them.
let released = Promise.resolve();

document.addEventListener("pointerdown", ({ button }) => {
  if (button !== 0) return;
  released = new Promise((resolve) => {
    const listening = new AbortController();
    const release = () => {
      listening.abort();
      setTimeout(resolve, 100);
    };
    for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
      addEventListener(type, release, { signal: listening.signal });
    }
  });
});

// Only what differs is changed, so focus, scrolling and the element under the pointer all stay.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  updateChildren(old, fresh);
}

function updateChildren(parent, fresh) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...parent.children]) if (child.id && !wanted.has(child.id)) child.remove();
  const named = new Map([...parent.children].map((child) => [child.id, child]));
  let next = parent.firstChild;
  for (const child of [...fresh.childNodes]) {
    const isLikeNext = next && !next.id && next.nodeName === child.nodeName;
    const twin = child.id ? named.get(child.id) : isLikeNext && next;
    if (!twin) {
      parent.insertBefore(child, next);
      continue;
    }
    // Moving the twin would take its focus away, so what lies before it goes instead.
    while (next !== twin && next && !next.id) next = removeAndGoOn(next);
    if (next === twin) next = next.nextSibling;
    else parent.insertBefore(twin, next);
    update(twin, child);
  }
  while (next) next = removeAndGoOn(next);
}

function removeAndGoOn(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

// The reasons for which parts of the page are behind, by the part's id.
const held = new Map();

function hold(id, reason) {
  if (reason) held.set(id, reason);
  else held.delete(id);
  show("held", [...new Set(held.values())].join(" "));
  return Boolean(reason);
}

const SELECTED = "The part with selected text is not being updated. Clear the selection to go on.";

async function fetchPage(url) {
  const text = await (await ask(url)).text();
  await released;
  return new DOMParser().parseFromString(text, "text/html");
}

function isHeldBack(part, fresh) {
  return hold(part.id, isSelected(part) && fresh.innerHTML !== part.innerHTML && SELECTED);
}

async function refreshParts() {
  const page = await fetchPage(location.href);
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh && !isHeldBack(part, fresh)) update(part, fresh);
  }
}

// Results are read from the store, so they are asked for less often, and once for an ended job.
const results = { progress: null, dueAt: 0, isLoading: false };

async function refreshResults() {
  const [part, { progress, ended }] = [byId("results"), byId("summary").dataset];
  const isDue = progress !== results.progress || (ended === undefined && Date.now() > results.dueAt);
  if (results.isLoading || !isDue) return;
  results.isLoading = true;
  const began = Date.now();
  try {
    const fresh = (await fetchPage(part.dataset.source + location.search)).getElementById(part.id);
    if (isHeldBack(part, fresh)) return;
    updateChildren(part, fresh);
    if (results.progress === null && location.hash === "#results") part.scrollIntoView();
    results.progress = progress;
  } catch (error) {
    const notice = Object.assign(document.createElement("p"), { className: "notice bad" });
    notice.textContent = `Its trials and outputs can't be shown. ${error.message}`;
    part.replaceChildren(notice);
    if (error.status < 500 && error.status !== 429) results.progress = progress;
  } finally {
    Object.assign(results, { isLoading: false, dueAt: Date.now() + Math.max(3 * EVERY_MS, 10 * (Date.now() - began)) });
  }
}

const log = { stream: null, chosen: false };

function listStreams(names) {
  const select = byId("stream");
  const chosen = select.value;
  if (select.length !== names.length && document.activeElement !== select) {
    const options = names.map((name) => {
      const [task, attempt, rank] = name.split(".");
      return new Option(`task ${task}, attempt ${attempt}, node ${rank}`, name);
    });
    select.replaceChildren(...options);
    select.value = log.chosen ? chosen : names.findLast((name) => name.endsWith(".0"));
    select.parentElement.hidden = names.length < 2;
  }
  return select.value;
}

function asOnATerminal(text) {
  const lines = text.replace(/\x1b\[[0-?]*[ -/]*[@-~]/g, "").split(/\r?\n/);
  return lines.map((line) => line.split("\r").findLast((it) => it) ?? "").join("\n");
}

// A log is left alone while someone reads an earlier part of it, unless they chose another.
function isLogHeld(screen, isBehind) {
  if (log.chosen && byId("stream").value !== log.stream) return hold("log", null);
  const isScrolled = screen.scrollHeight - screen.scrollTop > screen.clientHeight + 30;
  const reason = isSelected(screen) ? SELECTED : isScrolled && "The log has more. Scroll to its end to follow it.";
  hold("log", isBehind && reason);
  return Boolean(reason);
}

async function refreshLog() {
  const [screen, { workload, task }] = [byId("log"), byId("logs").dataset];
  const url = `/v1/workloads/${encodeURIComponent(workload)}/logs`;
  const reply = await ask(url).catch((error) => {
    if (error.status !== 404) throw error;
    screen.dataset.empty = error.message; // It has expired.
  });
  if (!reply) return;
  const sizes = await reply.json();
  const names = Object.keys(sizes).filter((name) => !task || name.startsWith(`${task}.`));
  names.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const isBehind = sizes[log.stream] > log.offset || names.length !== byId("stream").length;
  if (isLogHeld(screen, isBehind)) return;
  const stream = listStreams(names);
  if (!stream || (stream === log.stream && log.offset >= sizes[stream])) return;
  const first = Math.max(sizes[stream] - LOG_BYTES, 0);
  const startsAnew = stream !== log.stream || log.offset < first;
  const offset = startsAnew ? first : log.offset;
  const bytes = await (await ask(`${url}/${stream}?offset=${offset}`)).arrayBuffer();
  await released;
  if (isLogHeld(screen, true)) return;
  if (startsAnew) Object.assign(log, { stream, text: "", decoder: new TextDecoder() });
  log.offset = offset + bytes.byteLength;
  log.text = (log.text + log.decoder.decode(bytes, { stream: true })).slice(-LOG_BYTES);
  screen.textContent = asOnATerminal(log.text);
  screen.scrollTop = screen.scrollHeight;
}

// One at a time, so that no piece of a log is fetched twice.
let turns = Promise.resolve();
// Each refusal is written in the audit log, so a page that has been refused asks no more.
let isRefused = false;

function refresh({ parts }) {
  turns = turns.then(async () => {
    if (isRefused) return;
    if (parts) await refreshParts();
    if (byId("results")?.dataset.source) refreshResults();
    if (byId("logs")) await refreshLog();
    show("trouble", "");
  }).catch((error) => {
    isRefused = [401, 403].includes(error.status);
    show("trouble", error.message + (isRefused ? " This page is no longer being updated." : ""));
  });
  return turns;
}

async function keepUpToDate() {
  const began = performance.now();
  if (!document.hidden && byId("pause").ariaPressed !== "true") await refresh({ parts: true });
  // A slow server is asked less often.
  if (!isRefused) setTimeout(keepUpToDate, Math.max(EVERY_MS, 10 * Math.min(performance.now() - began, 2000)));
}

async function retry({ workload, name }, failed) {
  const which = failed ? `the tasks of ${name} that did not succeed` : name;
  if (!confirm(`Run ${which} again, with the same code and from the checkpoints that it has?`)) return;
  const accepted = await change("POST", `/v1/workloads/${encodeURIComponent(workload)}/retry`, { failed });
  location.assign(`/workloads/${encodeURIComponent(accepted.id)}`);
}

const BUTTONS = {
  theme() {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    localStorage.theme = root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  },
  pause(button) {
    button.ariaPressed = String(button.ariaPressed !== "true");
    hold("pause", button.ariaPressed === "true" && "This page is paused. Work goes on.");
  },
  dismiss: () => showFailure(""),
  async "sign-out"() {
    await change("DELETE", "/v1/session").catch((error) => {
      if (error.status !== 401) throw error;
    });
    location.assign("/");
  },
  async cancel(button) {
    const { workload, name } = button.parentElement.dataset;
    if (!confirm(`Cancel ${name}?`)) return;
    await change("POST", `/v1/workloads/${encodeURIComponent(workload)}/cancel?earlier_too=true`);
    await refresh({ parts: true });
  },
  async "stop-update"(button) {
    const { workload } = button.parentElement.dataset;
    if (!confirm(`Stop the update to ${workload}, and go on with the version before it?`)) return;
    await change("POST", `/v1/workloads/${encodeURIComponent(workload)}/rollback`);
    await refresh({ parts: true });
  },
  retry: (button) => retry(button.parentElement.dataset, false),
  "retry-failed": (button) => retry(button.parentElement.dataset, true),
};

// A second click on Retry must not start a second job.
const underWay = new Set();

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("button[id]") || underWay.has(target.id)) return;
  underWay.add(target.id);
  try {
    await BUTTONS[target.id](target);
  } catch (error) {
    showFailure(error.message);
  } finally {
    underWay.delete(target.id);
  }
});

// The token is traded for a one-time link, as `burstlane dashboard` does, and is kept nowhere.
async function signIn(event) {
  event.preventDefault();
  const token = byId("token").value.trim();
  const isPage = !location.pathname.startsWith("/v1/");
  try {
    if (!/^[!-~]+$/.test(token)) throw new Error("That is not a token. Paste it whole, with nothing around it.");
    const options = { method: "POST", headers: { Authorization: `Bearer ${token}` } };
    const link = await (await ask("/v1/session/links", options)).json();
    await ask(link.path);
    if (isPage) location.reload();
    else location.assign("/");
  } catch (error) {
    showFailure(error.message);
  }
}

document.addEventListener("DOMContentLoaded", () => {
  byId("sign-in")?.addEventListener("submit", signIn);
  byId("stream")?.addEventListener("change", () => {
    log.chosen = true;
    refresh({ parts: false });
  });
  if (!byId("pause")) return;
  refresh({ parts: false });
  setTimeout(keepUpToDate, EVERY_MS);
});
