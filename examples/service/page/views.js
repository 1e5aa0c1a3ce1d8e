// What the server knows, as elements. It enters the page as text nodes, never as markup.

export const STATUSES = {
  empty: "Ready",
  answered: "Ready",
  unfinished: "Working",
  paused: "Waiting",
  cancelled: "Stopped",
  failed: "Failed",
};
export const WAITS = {
  approval: "Waiting for approval",
  question: "Waiting for your answer",
  external: "Waiting for the carrier",
};
export const NOT_THROUGH = "That may not have got through. Please try again.";
const STATES = {
  running: "Running",
  requested: "Not started",
  approval: "Needs approval",
  question: "Needs an answer",
  external: "Waiting",
  interrupted: "Stopped",
  ok: "Done",
  error: "Failed",
  timeout: "Outcome unknown",
  unknown: "Outcome unknown",
  denied: "Denied",
  not_run: "Not run",
};
const TITLES = {
  find_order: ({ order_id }) => `Look up ${order_id}`,
  track_parcel: ({ order_id }) => `Track ${order_id}`,
  refund: ({ order_id, euros }) => `Refund €${euros} for ${order_id}`,
  book_pickup: ({ order_id }) => `Collect ${order_id}`,
};
const LOOKUPS = ["find_order", "track_parcel"];
const UNKNOWN = "This was cut short, and may have gone through. Check before you try it again.";

const ms = (seconds) => `${Math.round(seconds * 1000)} ms`;
const title = ({ name, input }) => TITLES[name]?.(input) ?? `${name} ${JSON.stringify(input) ?? ""}`;

function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function button(label, action, disabled = false) {
  return Object.assign(make("button", "", label), { onclick: action, disabled });
}

/** Gives `parent` one child for each item. Those that have not changed keep their focus and selection. */
export function patch(parent, items, view) {
  items.forEach((item, place) => {
    const signature = JSON.stringify(item);
    const old = parent.children[place];
    if (old?.signature === signature) return;
    const element = Object.assign(view(item), { signature });
    if (old) old.replaceWith(element);
    else parent.append(element);
  });
  while (parent.children.length > items.length) parent.lastChild.remove();
}

/** The journal's state of a call, in the terms that matter to a person. */
export function stateOf({ state, name }, isWorking) {
  const isLookup = LOOKUPS.includes(name);
  // A call without side effects is not recorded as started.
  if (isWorking && (state === "started" || (state === "requested" && isLookup))) return "running";
  if (state === "started" || state === "unknown") return isLookup ? "interrupted" : "unknown";
  return state === "timeout" && isLookup ? "error" : state;
}

export function itemView(item, actions) {
  if (item.type === "user") return make("p", "user", item.text);
  if (item.type === "unsent") return unsentView(item, actions);
  if (item.type === "reply") return make("p", "assistant", item.text);
  if (item.type === "call") return callView(item, actions);
  const hasFailed = item.outcome === "failed";
  const text = hasFailed ? "Something went wrong, and this was not finished." : "Stopped.";
  const again = button(hasFailed ? "Try again" : "Carry on", actions.resume, item.isPosting);
  return make("div", `end ${item.outcome}`, text, item.isLast ? make("div", "", again) : "");
}

function unsentView({ id, text, isPosting }, actions) {
  const view = make("div", "unsent", make("p", "user", text), make("small", "", isPosting ? "Sending" : NOT_THROUGH));
  if (!isPosting) {
    const again = button("Send again", () => actions.send({ id, text }));
    const discard = button("Discard", () => actions.discard(id));
    view.append(make("div", "", again, discard));
  }
  return view;
}

function field(label, properties) {
  return Object.assign(make("input", ""), { ariaLabel: label, required: true }, properties);
}

/** A refund can be approved for less than the model has asked. */
function approvalControls({ id, name, input, isPosting }, actions) {
  const deny = button("Deny", () => actions.decide(id, false), isPosting);
  if (name !== "refund") return [button("Approve", () => actions.decide(id, true), isPosting), deny];
  const amount = field("Euros to refund", { type: "number", min: 1, max: input.euros, value: input.euros });
  function approve() {
    const euros = amount.valueAsNumber;
    if (amount.reportValidity()) actions.decide(id, true, euros === input.euros ? null : euros);
  }
  return [button("Approve", approve, isPosting), deny, make("label", "", "€ ", amount)];
}

/** The shop's questions offer a choice. Any other schema would need a form of its own here. */
function questionControls({ pending, isPosting }, actions) {
  const choices = pending.schema.enum ?? [];
  return [
    make("p", "", pending.info),
    ...choices.map((value) => button(String(value), () => actions.answer(pending.id, value), isPosting)),
    button("Skip", () => actions.decide(pending.id, false), isPosting),
  ];
}

function callView(call, actions) {
  const detail = make("div", "detail");
  const { pending } = call;
  if (pending) {
    if (pending.kind === "approval") detail.append(...approvalControls(call, actions));
    if (pending.kind === "question") detail.append(...questionControls(call, actions));
    if (pending.expires_at) detail.append(make("small", "", `Until ${new Date(pending.expires_at * 1000).toLocaleString()}`));
  } else if (call.state === "unknown" || call.state === "timeout") {
    detail.append(UNKNOWN);
  } else if (call.state === "denied" || call.state === "not_run") {
    detail.append(call.state === "denied" ? "You denied this." : "The turn ended before this could run.");
  } else {
    const text = call.state === "running" ? call.progress : call.content;
    if (typeof text === "string") detail.append(text);
  }
  const state = pending && call.isPosting ? "Sending" : STATES[pending?.kind ?? call.state];
  const card = make("div", "call", make("span", "state", state), make("b", "", title(call)), detail);
  card.dataset.state = call.state;
  card.classList.toggle("decision", !LOOKUPS.includes(call.name));
  return card;
}

/** Each reply begins a round, which has a lane for it and for each of its calls that has ended. */
export function roundsOf(items) {
  const rounds = [];
  for (const { type, time, duration, ...item } of items) {
    if (type === "reply") rounds.push({ number: rounds.length + 1, lanes: [] });
    if (!time || !duration) continue;
    const lane =
      type === "reply"
        ? { name: "Reply", state: "reply", start: time - duration }
        : { name: title(item), state: item.state, start: time };
    rounds.at(-1).lanes.push({ ...lane, duration });
  }
  return rounds.filter(({ lanes }) => lanes.length);
}

/** Lanes that start from 0, without the time in which none ran, such as a wait for approval. */
function withoutWaits(lanes) {
  const shifted = lanes.map((lane) => ({ ...lane }));
  let waited = 0;
  let busyUntil = 0;
  for (const lane of shifted.toSorted((a, b) => a.start - b.start)) {
    waited += Math.max(0, lane.start - busyUntil);
    busyUntil = Math.max(busyUntil, lane.start + lane.duration);
    lane.start -= waited;
  }
  return shifted;
}

export function roundView(round) {
  const lanes = withoutWaits(round.lanes);
  const length = Math.max(...lanes.map(({ start, duration }) => start + duration));
  const section = make("section", "", make("h3", "", `Round ${round.number}, ${ms(length)}`));
  for (const { name, state, start, duration } of lanes) {
    const bar = make("div", "bar");
    bar.dataset.state = state;
    bar.style.marginLeft = `${(100 * start) / length}%`;
    bar.style.width = `${(100 * duration) / length}%`;
    section.append(make("div", "lane", make("span", "", name), make("div", "", bar), make("span", "", ms(duration))));
  }
  return section;
}

export function linkView({ id, title, status, isCurrent }) {
  const link = make("a", "", title || "Untitled", make("small", "", STATUSES[status]));
  link.href = `#${id}`;
  if (isCurrent) link.setAttribute("aria-current", "page");
  return link;
}
