// The page shows the stored conversation, and never guesses what a click has done. Events only add what is not stored
// yet, such as a reply that is being written, and say when to read the conversation again.

import { Outbox } from "./outbox.js";
import { get, oneAtATime, post } from "./requests.js";
import { guardTaps } from "./taps.js";
import { NOT_THROUGH, STATUSES, WAITS, itemView, linkView, patch, roundView, roundsOf, stateOf } from "./views.js";

const $ = (selector) => document.querySelector(selector);
const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;
const EMPTY = { status: "empty", items: [] };
const POLL_MS = 2000; // for what another tab does, and for a server that comes back
const LIST_STEP = 30;

let notice = null; // its `text`, and perhaps `isOutdated`, which says when to take it down

if (!UUID.test(location.hash.slice(1))) {
  if (location.hash) notice = { text: "That link is incomplete. Pick a conversation, or begin a new one here." };
  history.replaceState(null, "", `#${crypto.randomUUID()}`);
}
addEventListener("hashchange", () => location.reload());
const id = location.hash.slice(1);
const url = `/conversations/${id}`;

let stored = null; // the conversation, once it has been read
let conversations = []; // one more than is listed, if there are older ones
let listed = LIST_STEP;
let isOffline = false;
let source = null; // the EventSource, while a turn is watched
const drafts = new Map(); // the text of each reply that the events tell of, by run and round
let repliesBeforeDrafts = 0; // how many replies the conversation had where the events begin
let isRetrying = false;
const progress = new Map();
const outbox = new Outbox(id);
const posting = new Set(); // what is on its way to the server: "stop", "resume", and the ids of calls and messages
const changeLayout = guardTaps($("#log"));

// Showing

function isWorking() {
  const hasStartedCalls = stored?.items.some((item) => item.state === "started");
  return stored?.status === "unfinished" || (stored?.status === "paused" && hasStartedCalls);
}

function canStop() {
  return stored?.status === "unfinished" || stored?.status === "paused";
}

function statusText() {
  if (isOffline) return stored ? "Reconnecting" : "Cannot connect. Trying again";
  if (!stored) return "Loading";
  if (posting.has("stop") && canStop()) return "Stopping";
  if (isWorking()) return isRetrying ? "The model is busy. Trying again" : "Working";
  return stored.status === "paused" ? WAITS[stored.pending[0].kind] : STATUSES[stored.status];
}

const hasText = (item) => item.type === "reply" && item.text.trim() !== "";

/** Replies are stored in the order of their drafts, so a count tells which drafts the conversation has by now. */
function unstoredReplies() {
  const storedDrafts = stored.items.filter(hasText).length - repliesBeforeDrafts;
  const replies = [...drafts.values()].map((text) => ({ type: "reply", text }));
  return replies.filter(hasText).slice(Math.max(storedDrafts, 0));
}

function shownItems() {
  const working = isWorking();
  const items = (stored ?? EMPTY).items.map((item, place, all) => {
    if (item.type === "end") return { ...item, isLast: place === all.length - 1, isPosting: posting.has("resume") };
    if (item.type !== "call") return item;
    const pending = stored.pending.find((call) => (call.call_id ?? call.id) === item.id);
    const state = stateOf(item, working);
    return { ...item, state, pending, progress: progress.get(item.id), isPosting: posting.has(pending?.id) };
  });
  const unsent = outbox.messages.map((message) => ({ type: "unsent", ...message, isPosting: posting.has(message.id) }));
  return [...items, ...(working ? unstoredReplies() : []), ...unsent];
}

function shownLinks() {
  // An AG-UI thread need not have an id that this page can open.
  const links = conversations.slice(0, listed).filter((each) => UUID.test(each.id));
  const status = isWorking() ? "unfinished" : stored?.status;
  return links.map((each) => (each.id === id ? { ...each, status: status ?? each.status, isCurrent: true } : each));
}

/** A screen reader repeats a live region that is written to, so equal text is left alone. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function render() {
  const items = shownItems();
  const panes = [$("#log"), $("aside")];
  const atTheEnd = panes.filter((pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight < 80);
  changeLayout(() => {
    patch($("#log"), items, (item) => itemView(item, actions));
    patch($("#rounds"), roundsOf(items), roundView);
    patch($("#links"), shownLinks(), linkView);
    $("#older").hidden = conversations.length <= listed;
    setText($("#status"), statusText());
    setText($("#notice"), notice?.text ?? "");
    for (const pane of atTheEnd) pane.scrollTop = pane.scrollHeight;
  });
  $("#stop").disabled = !canStop() || posting.has("stop");
}

// Reading

const refresh = oneAtATime(async () => {
  try {
    const latest = await get(url, EMPTY);
    if (latest.status !== stored?.status) refreshList();
    const hasChanged = JSON.stringify(latest) !== JSON.stringify(stored);
    stored = latest;
    isOffline = false;
    for (const item of stored.items) if (item.type === "user") outbox.remove(item.id);
    if (notice?.isOutdated?.()) notice = null;
    if (stored.status === "unfinished" || (stored.status === "paused" && hasChanged)) watch();
  } catch {
    isOffline = true;
  }
  render();
});

const refreshList = oneAtATime(async () => {
  // After a failure the old list stays until the next poll.
  conversations = await get(`/conversations?limit=${listed + 1}`, []).catch(() => conversations);
  render();
});

function poll() {
  if (document.hidden) return;
  refresh();
  refreshList();
}

const draftKey = ({ run_id, round }) => `${run_id} ${round}`;

function beginDraftsAfter(items) {
  drafts.clear();
  repliesBeforeDrafts = items.filter(hasText).length;
}

const handlers = {
  text_delta(event) {
    isRetrying = false;
    drafts.set(draftKey(event), (drafts.get(draftKey(event)) ?? "") + event.text);
  },
  reply_discarded(event) {
    drafts.delete(draftKey(event));
    isRetrying = event.retry_in !== null;
  },
  tool_progress: ({ call_id, data }) => progress.set(call_id, data),
  round_finished() {
    isRetrying = false;
    refresh();
  },
  request_finished: refresh,
  tool_started: refresh,
  tool_finished: refresh,
  calls_pending: refresh,
  run_finished: refresh,
  turn_snapshot({ items }) {
    beginDraftsAfter(items);
    refresh();
  },
};

/** The browser reconnects by itself and misses nothing, until the server says that the turn is over. */
function watch() {
  if (source) return;
  const lastPrompt = stored.items.findLastIndex((item) => item.source === "prompt");
  beginDraftsAfter(stored.items.slice(0, lastPrompt));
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

/** Posts, and then reads what came of it. Gives the response, or `null` if none came. */
async function submit(route, body) {
  const wasWorking = isWorking();
  const response = await post(`${url}/${route}`, body);
  if (response?.ok && !wasWorking) {
    source?.close(); // the stream may be waiting to hear that the last turn is over
    source = null;
  }
  await refresh();
  return response;
}

/** Shows `key` as on its way for as long as `work` takes. */
async function whilePosting(key, work) {
  notice = null;
  posting.add(key);
  render();
  await work();
  posting.delete(key);
  render();
}

/** A request that seems to have failed may have arrived, or may yet. `hasArrived` looks for that in the conversation. */
function act({ key, route, body = {}, hasArrived, refusals = {} }) {
  return whilePosting(key, async () => {
    const response = await submit(route, body);
    if (response?.ok) return;
    if (refusals[response?.status]) notice = { text: refusals[response.status] };
    else if (!hasArrived()) notice = { text: NOT_THROUGH, isOutdated: hasArrived };
  });
}

const lastEnding = () => stored.items.findLast((item) => item.type === "end")?.time;
let lastMessage = Promise.resolve(); // each message waits for the one before, so that they arrive in order

const actions = {
  decide(call_id, approved, euros = null) {
    const hasArrived = () => !stored.pending?.some((call) => call.id === call_id);
    const refusals = { 422: "That no longer waits for a decision." };
    act({ key: call_id, route: "decisions", body: { call_id, approved, euros }, hasArrived, refusals });
  },
  answer(call_id, value) {
    const hasArrived = () => !stored.pending?.some((call) => call.id === call_id);
    const refusals = { 422: "That no longer waits for an answer." };
    act({ key: call_id, route: "answers", body: { call_id, value }, hasArrived, refusals });
  },
  stop() {
    const before = lastEnding();
    act({ key: "stop", route: "stop", hasArrived: () => !canStop() || lastEnding() !== before });
  },
  resume() {
    const before = lastEnding();
    act({ key: "resume", route: "resume", hasArrived: () => lastEnding() !== before });
  },
  send(message) {
    whilePosting(message.id, async () => {
      lastMessage = lastMessage.then(() => submit("messages", message));
      const response = await lastMessage;
      if (response?.status === 422) notice = { text: "That message has text which cannot be sent." };
    });
  },
  discard(messageId) {
    outbox.remove(messageId);
    render();
  },
};

$("form").onsubmit = (event) => {
  event.preventDefault();
  const text = $("#prompt").value;
  if (!text.trim()) return;
  $("#prompt").value = "";
  $("#log").scrollTop = $("#log").scrollHeight;
  actions.send(outbox.add(text));
};
$("#send").disabled = false;
$("details").open = matchMedia("(width > 60rem)").matches; // a narrow screen needs the room for the conversation
$("#stop").onclick = actions.stop;
$("#older").onclick = () => {
  listed += LIST_STEP;
  refreshList();
};

setInterval(poll, POLL_MS);
document.addEventListener("visibilitychange", poll);
refresh();
