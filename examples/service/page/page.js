// Whatever comes from the server enters the page as a text node, never as markup.

const $ = (selector) => document.querySelector(selector);
const ms = (seconds) => `${Math.round(seconds * 1000)} ms`;
const ENDINGS = { answered: "Ready", paused: "Waiting for approval", cancelled: "Stopped", failed: "Failed" };

if (!location.hash) history.replaceState(null, "", `#${crypto.randomUUID()}`);
addEventListener("hashchange", () => location.reload());
const url = `/conversations/${encodeURIComponent(location.hash.slice(1))}`;
const cards = new Map();
let reply = null; // the paragraph that text is streaming into
let round = []; // what this round has added to the log
let request = null;

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function log(element) {
  round.push(element);
  return $("#log").appendChild(element);
}

function showCall({ call_id, name, input, outcome, content, duration }) {
  if (!cards.has(call_id)) {
    const parts = [make("span", "state"), make("b", "", name), make("code", "input", JSON.stringify(input) ?? "")];
    cards.set(call_id, log(make("div", "call", ...parts, make("div", "detail"))));
  }
  const card = cards.get(call_id);
  card.dataset.outcome = outcome;
  card.querySelector(".state").textContent = duration === undefined ? outcome : `${outcome}, ${ms(duration)}`;
  const detail = card.querySelector(".detail");
  detail.textContent = typeof content === "string" ? content : JSON.stringify(content);
  if (outcome !== "waiting") return;
  for (const [label, approved] of [["Approve", true], ["Deny", false]]) {
    const button = detail.appendChild(make("button", "", label));
    button.disabled = request !== null;
    button.onclick = () => takeTurn({ approvals: { [call_id]: approved } });
  }
}

function showRound({ duration, first_token, streaming, stop_reason, calls }) {
  const model = [["first token", "idle", 0, first_token], ["reply", "streaming", first_token, streaming]];
  calls.sort((a, b) => a.start - b.start);
  const lanes = [...(stop_reason ? model : []), ...calls.map((c) => [c.name, c.outcome, c.start, c.duration])];
  if (!lanes.length) return;
  const section = make("section", "", make("h3", "", `Round ${$("#rounds").children.length + 1}, ${ms(duration)}`));
  for (const [name, outcome, start, length] of lanes) {
    const bar = make("div", "bar");
    bar.dataset.outcome = outcome;
    Object.assign(bar.style, { marginLeft: `${(100 * start) / duration}%`, width: `${(100 * length) / duration}%` });
    section.append(make("div", "lane", make("span", "", name), make("div", "", bar), make("span", "", ms(length))));
  }
  $("#rounds").appendChild(section).scrollIntoView({ block: "nearest" });
}

const handlers = {
  round_started() {
    [reply, round] = [null, []];
  },
  text_delta: ({ text }) => (reply ??= log(make("p", "assistant"))).append(text),
  reply_discarded() {
    round.forEach((element) => element.remove());
    handlers.round_started();
  },
  tool_started: (event) => showCall({ ...event, outcome: "running" }),
  tool_progress: (event) => showCall({ ...event, outcome: "running", content: event.data }),
  tool_finished: showCall,
  round_finished: showRound,
  run_paused: ({ pending }) => pending.forEach((call) => showCall({ ...call, call_id: call.id, outcome: "waiting" })),
};

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

async function post(turn, signal) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(turn), signal };
  let response = await fetch(url, options);
  // A run that was just stopped holds the conversation until its tools have ended.
  for (let tries = 0; response.status === 409 && tries < 10; tries++) {
    await new Promise((resolve) => setTimeout(resolve, 500));
    response = await fetch(url, options);
  }
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The server answered ${response.status}.`);
}

function setState(status, controller = null) {
  request = controller;
  $("#status").textContent = status;
  for (const button of document.querySelectorAll("button")) button.disabled = (button.id === "stop") === !request;
  $("#log").scrollTop = $("#log").scrollHeight;
}

function closeCalls(from, outcome) {
  for (const [call_id, card] of cards) if (card.dataset.outcome === from) showCall({ call_id, outcome });
}

async function takeTurn(turn) {
  setState("Working", new AbortController());
  let ending = null;
  try {
    const response = await post(turn, request.signal);
    if (turn.prompt) {
      closeCalls("waiting", "not run");
      log(make("p", "user", turn.prompt));
      if ($("#prompt").value === turn.prompt) $("#prompt").value = "";
    }
    for (const [call_id, approved] of Object.entries(turn.approvals ?? {})) {
      showCall({ call_id, outcome: approved ? "approved" : "denied" });
    }
    for await (const event of events(response)) {
      const { scrollTop, scrollHeight, clientHeight } = $("#log");
      handlers[event.type]?.(event);
      if (scrollHeight - scrollTop - clientHeight < 80) $("#log").scrollTop = $("#log").scrollHeight;
      if (event.type === "run_finished") ending = event;
    }
    if (!ending || ending.error) throw new Error(ending ? `The run failed: ${ending.error}.` : "The connection was lost.");
  } catch (error) {
    ending = { outcome: request.signal.aborted ? "cancelled" : "failed" };
    if (!request.signal.aborted) log(make("p", "problem", error.message));
  }
  for (const call_id in turn.approvals) {
    const running = cards.get(call_id).dataset.outcome === "running";
    if (running) showCall({ call_id, outcome: "approved", content: "It goes on. Reload the page for its result." });
  }
  closeCalls("running", "stopped");
  setState(ENDINGS[ending.outcome]);
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  takeTurn({ prompt: $("#prompt").value });
};
// Closing the connection is what stops a run, so it works whichever process of the service has it.
$("#stop").onclick = () => request.abort();

const stored = await fetch(url);
if (stored.ok) for (const item of await stored.json()) item.role ? log(make("p", item.role, item.text)) : showCall(item);
else if (stored.status !== 404) log(make("p", "problem", `The conversation could not be loaded (${stored.status}).`));
setState($('[data-outcome="waiting"]') ? ENDINGS.paused : "Ready");
