import { humanize } from "../lib/format";

export type Tone = "good" | "bad" | "wait" | "active" | "plain";

const TONES: [Tone, string[]][] = [
  ["good", ["completed", "achieved", "won", "ready", "approved", "resolved"]],
  ["bad", ["failed", "blocked", "denied", "rejected", "silent"]],
  ["wait", ["paused", "waiting", "undoing", "suspended", "unknown", "interrupted", "busy"]],
  ["active", ["running", "active", "executing", "unfinished", "bidding"]],
];

export function toneOf(status: string): Tone {
  return TONES.find(([, statuses]) => statuses.includes(status))?.[0] ?? "plain";
}

export function Badge({ status, label }: { status: string; label?: string }) {
  return <span class={`badge ${toneOf(status)}`}>{label ?? humanize(status)}</span>;
}
