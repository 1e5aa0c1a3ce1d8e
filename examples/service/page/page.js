// The page shows the stored conversation, and never guesses what a click has done. Events only add what is not stored
// yet, such as a reply that is being written, and say when to read the conversation again.

import { STATUSES, itemView, linkView, patch, roundView, roundsOf, stateOf } from "./views.js";

const $ = (selector) => document.querySelector(selector);
const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;
const EMPTY = { status: "empty", items: [] };
const POLL_MS = 2000; // for what another tab does, and for a server that comes back
const PATIENCE_MS = 30_000;

if (!UUID.test(location.hash.slice(1))) {
  if (location.hash) $("#notice").textContent = "That link is incomplete. Pick a conversation, or begin a new one here.";
  history.replaceState(null, "", `#${crypto.randomUUID()}`);
}
addEventListener("hashchange", () => location.reload());
const id = location.hash.slice(1);
const url = `/conversations/${id}`;

let stored = null; // the conversation, once it has been read
let conversations = [];
let isOffline = false;
let source = null; // the EventSource, while a turn is watched
let drafts = []; // the text of each request of the turn, and when it was sent
let isRetrying = false;
const progress = new Map();
let unsent = null; // a message keeps its id until the server has it, so that it never arrives twice

// Showing

function isWorking() {
  const hasStartedCalls = stored?.items.some((item) => item.state === "started");
  return stored?.status === "unfinished" || (stored?.status === "paused" && hasStartedCalls);
}

function statusText() {
  if (isOffline) return stored ? "Reconnecting" : "Cannot connect. Trying again";
  if (!stored) return "Loading";
  if (isWorking()) return isRetrying ? "The model is busy. Trying again" : "Working";
  return STATUSES[stored.status];
}

function shownItems() {
  const working = isWorking();
  const items = (stored ?? EMPTY).items.map((item, place, all) => {
    if (item.type === "call") return { ...item, state: stateOf(item, working), progress: progress.get(item.id) };
    return item.type === "end" ? { ...item, isLast: place === all.length - 1 } : item;
  });
  const lastStored = items.findLast((item) => item.type === "reply")?.time ?? 0;
  const unstored = working ? drafts.filter((draft) => draft.since > lastStored) : [];
  return [...items, ...unstored.map(({ text }) => ({ type: "reply", text }))];
}

function render() {
  const items = shownItems();
  const panes = [$("#log"), $("aside")];
  const atTheEnd = panes.filter((pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight < 80);
  patch($("#log"), items, (item) => itemView(item, actions));
  patch($("#rounds"), roundsOf(items), roundView);
  patch($("nav"), conversations.map((each) => ({ ...each, isCurrent: each.id === id })), linkView);
  for (const pane of atTheEnd) pane.scrollTop = pane.scrollHeight;
  const status = statusText();
  if ($("#status").textContent !== status) $("#status").textContent = status;
  $("#send").disabled = !stored || isWorking();
  $("#stop").disabled = !isWorking();
}

// Reading

async function request(path, options) {
  const send = () => fetch(path, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) });
  const response = await send();
  if (response.status !== 401) return response;
  await fetch("/"); // the cookie has gone, and this sets a new one
  return send();
}

async function get(path, missing) {
  const response = await request(path);
  if (response.status === 404) return missing;
  if (!response.ok) throw new Error(`${path}: ${response.status}`);
  return response.json();
}

async function read() {
  try {
    const latest = await get(url, EMPTY);
    // An AG-UI thread need not have an id that this page can open.
    if (latest.status !== stored?.status) conversations = (await get("/conversations")).filter((c) => UUID.test(c.id));
    const hasChanged = JSON.stringify(latest) !== JSON.stringify(stored);
    stored = latest;
    isOffline = false;
    if (stored.items.some((item) => item.type === "user" && item.id === unsent?.id)) forgetUnsent();
    if (stored.status === "unfinished" || (stored.status === "paused" && hasChanged)) watch();
  } catch {
    isOffline = true;
  }
  render();
}

let reading = Promise.resolve();
let isQueued = false;

/** Reads one at a time, so that an old answer never replaces a newer one. */
function refresh() {
  if (isQueued) return reading;
  isQueued = true;
  reading = reading.then(() => {
    isQueued = false;
    return read();
  });
  return reading;
}

const handlers = {
  request_started: ({ time }) => drafts.push({ since: time, text: "" }),
  text_delta({ text }) {
    isRetrying = false;
    if (drafts.length) drafts.at(-1).text += text;
  },
  reply_discarded({ retry_in }) {
    drafts.pop();
    isRetrying = retry_in !== null;
  },
  tool_progress: ({ call_id, data }) => progress.set(call_id, data),
  round_finished() {
    isRetrying = false;
    refresh();
  },
  request_finished: refresh,
  tool_started: refresh,
  tool_finished: refresh,
  run_finished: refresh,
  turn_snapshot: refresh,
};

/** The browser reconnects by itself and misses nothing, until the server says that the turn is over. */
function watch() {
  if (source) return;
  drafts = [];
  source = new EventSource(`${url}/events`);
  for (const [type, handler] of Object.entries(handlers)) {
    source.addEventListener(type, ({ data }) => {
      handler(JSON.parse(data));
      render();
    });
  }
  source.onerror = () => {
    if (source.readyState === EventSource.CLOSED) source = null;
    else refresh();
  };
}

// Acting

/** Says whether the server has taken it. `refusals` has a sentence for each status that is no fault. */
async function post(action, body, refusals = {}) {
  $("#notice").textContent = "";
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await request(`${url}/${action}`, options).catch(() => null);
  if (response?.ok) {
    source?.close(); // it may be waiting to hear that the last turn is over
    source = null;
  }
  const before = JSON.stringify(stored);
  await refresh();
  if (response?.ok) return true;
  // With no response it may have arrived all the same, which the conversation then shows.
  if (response || JSON.stringify(stored) === before) {
    $("#notice").textContent = refusals[response?.status] ?? "That did not get through. Please try again.";
  }
  return false;
}

function forgetUnsent() {
  if (unsent && $("#prompt").value === unsent.text) $("#prompt").value = "";
  unsent = null;
}

const actions = {
  decide: (call_id, approved) => post("decisions", { call_id, approved }, { 422: "That was already decided." }),
  resume: () => post("resume", {}, { 409: "It has already been resumed." }),
};

$("#stop").onclick = () => post("stop", {});
$("form").onsubmit = async (event) => {
  event.preventDefault();
  const text = $("#prompt").value;
  if (unsent?.text !== text) unsent = { id: crypto.randomUUID(), text };
  const refusals = { 409: "An answer is still being written. Send this when it is done.", 422: "Please write a message." };
  if (await post("messages", unsent, refusals)) forgetUnsent();
};

setInterval(() => document.hidden || refresh(), POLL_MS);
document.addEventListener("visibilitychange", refresh);
refresh();
