// Turns the events of a run into what its turn shows.
import type { Json, JsonObject } from "../api/json";
import type { RunEvent, RunResult } from "../api/types";

interface Common {
  key: string;
  agent: string;
}
export interface ToolPart extends Common {
  type: "tool";
  tool: string;
  callId: string;
  arguments: JsonObject;
  outcome?: { output: Json; error: string | null };
}
export type Part =
  | ToolPart
  | (Common & { type: "text" | "reasoning"; messageId?: string; text: string })
  | (Common & { type: "partial_output"; messageId: string; output: Json })
  | (Common & { type: "decision"; kind: string; choice: string; reason: string })
  | (Common & { type: "question" });

export interface Transcript {
  parts: Part[];
  result?: RunResult;
}

function addEvent(parts: Part[], event: RunEvent): Part[] {
  const common = { key: String(event.id), agent: event.agent };
  const messageId = "message_id" in event ? event.message_id : undefined;
  const isOfMessage = (part: Part) => "messageId" in part && part.messageId === messageId;
  const at = messageId
    ? parts.findLastIndex((part) => part.type === event.type && isOfMessage(part))
    : -1;
  const put = (part: Part) =>
    at < 0 ? [...parts, part] : parts.with(at, { ...part, key: parts[at]?.key ?? "" });
  switch (event.type) {
    case "text":
    case "reasoning": {
      const earlier = parts[at];
      const text = (earlier && "text" in earlier ? earlier.text : "") + event.text;
      return put({ ...common, type: event.type, messageId, text });
    }
    case "partial_output":
      return put({
        ...common,
        type: event.type,
        messageId: event.message_id,
        output: event.output,
      });
    case "text_reset":
      return parts.filter((part) => !isOfMessage(part));
    case "tool_call":
      return put({
        ...common,
        type: "tool",
        tool: event.tool,
        callId: event.call_id,
        arguments: event.arguments,
      });
    case "tool_result": {
      const call = parts.findLast(
        (part) =>
          part.type === "tool" &&
          part.callId === event.call_id &&
          part.tool === event.tool &&
          !part.outcome,
      );
      return parts.map((part) => (part === call ? { ...part, outcome: event } : part));
    }
    case "decision":
      return put({
        ...common,
        type: "decision",
        kind: event.kind,
        choice: event.choice,
        reason: event.reason,
      });
    case "paused": {
      const unseen = event.pending.filter(({ id }) => !parts.some((part) => part.key === id));
      return [
        ...parts,
        ...unseen.map(({ id, agent }): Part => ({ type: "question", key: id, agent })),
      ];
    }
    case "result": // Its output replaces what was known of it before.
      return parts.filter((part) => part.type !== "partial_output");
    default:
      return parts;
  }
}

export function addEvents({ parts, result }: Transcript, events: RunEvent[]): Transcript {
  const last = events.at(-1);
  return {
    parts: events.reduce(addEvent, parts),
    result: last?.type === "result" ? last.result : result,
  };
}

/** Whether the result's output has already been shown as streamed text. */
export function wasStreamed({ parts, result }: Transcript): boolean {
  const text = parts.findLast((part) => part.type === "text");
  const output = result?.output;
  return (
    !!text && "text" in text && typeof output === "string" && text.text.trim() === output.trim()
  );
}
