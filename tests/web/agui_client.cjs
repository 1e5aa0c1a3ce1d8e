// Drives the real AG-UI client: reads a step from each line of stdin, and prints the client's state after it.
const { createInterface } = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");

const agent = new HttpAgent({ url: process.argv[2], threadId: "thread" });
const complaints = [];
console.warn = console.error = (...parts) => complaints.push(parts.join(" "));

(async () => {
  for await (const line of createInterface({ input: process.stdin })) {
    const { add = [], resume } = JSON.parse(line);
    const events = [];
    for (const message of add) agent.addMessage({ id: crypto.randomUUID(), ...message });
    await agent
      .runAgent({ resume }, { onEvent: ({ event }) => void events.push(event) })
      .catch((error) => complaints.push(String(error)));
    console.log(JSON.stringify({ events, complaints, messages: agent.messages, interrupts: agent.pendingInterrupts }));
  }
})();
