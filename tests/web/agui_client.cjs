// Drives the real AG-UI client: reads a step from each line of stdin, and prints the client's state after it.
const { createInterface } = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");

const connect = () => new HttpAgent({ url: process.argv[2], threadId: "thread" });
let agent = connect();
const complaints = [];
console.warn = console.error = (...parts) => complaints.push(parts.join(" "));

(async () => {
  for await (const line of createInterface({ input: process.stdin })) {
    // `fresh` is a reload, `keep` drops all later messages, and `leave` disconnects at an event of that type.
    const { fresh, keep, add = [], state, leave, ...parameters } = JSON.parse(line);
    if (fresh) agent = connect();
    if (keep) agent.setMessages(agent.messages.slice(0, keep));
    if (state) agent.setState(state);
    for (const message of add) agent.addMessage({ id: crypto.randomUUID(), ...message });
    const events = [];
    const onEvent = ({ event }) => {
      events.push(event);
      if (event.type === leave) agent.abortRun();
    };
    await agent.runAgent(parameters, { onEvent }).catch((error) => complaints.push(String(error)));
    const { messages, pendingInterrupts: interrupts } = agent;
    console.log(JSON.stringify({ events, complaints, messages, interrupts, state: agent.state }));
  }
})();
