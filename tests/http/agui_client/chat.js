// Drives the real AG-UI client. Each line of input is a request, and gets one line of output.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

let agent;
for await (const line of createInterface({ input: process.stdin })) {
  const { connect, messages = [], ...parameters } = JSON.parse(line);
  if (connect) {
    agent = new HttpAgent(connect);
  }
  agent.addMessages(messages.map((message) => ({ id: crypto.randomUUID(), ...message })));
  const events = [];
  let error = null;
  try {
    await agent.runAgent(parameters, { onEvent: ({ event }) => void events.push(event) });
  } catch (thrown) {
    error = String(thrown);
  }
  console.log(JSON.stringify({ events, error, messages: agent.messages }));
}
