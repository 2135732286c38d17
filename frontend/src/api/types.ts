// The server's replies. See `_models.py` in agentkit_http, and in its `_console` package.
import type { Json, JsonObject } from "./json";

export type RunStatus =
  "queued" | "running" | "paused" | "blocked" | "undoing" | "completed" | "failed" | "cancelled";
export type Action = "approve" | "reject" | "resolve";

export interface Session {
  user_id: string | null;
  tenant_id: string | null;
  now: number;
  id_prefix: string;
}

export interface Page<T> {
  items: T[];
  next: string | null;
}

export interface Decision {
  action: Action;
  at: number;
  by: string | null;
  reason: string | null;
  arguments: JsonObject | null;
  output: Json;
}

export interface PendingItem {
  id: string;
  kind: "approval" | "in_doubt" | "escalation" | "external";
  run_id: string;
  agent: string;
  tool: string | null;
  arguments: JsonObject;
  reason: string;
  created_at: number;
  expires_at: number | null;
  user_id: string | null;
  tenant_id: string | null;
  schema: JsonObject | null;
  undoing: "call" | "undo" | null;
  decision: Decision | null;
}

export interface Item extends PendingItem {
  prompt: string;
  tool_description: string;
  may_answer: boolean;
}

export interface Wait {
  kind: "person" | "timer" | "signal";
  name: string | null;
  until: number | null;
}

export interface RunError {
  type: string;
  message: string;
}

export interface RunSummary {
  run_id: string;
  agent: string;
  status: RunStatus;
  prompt: string;
  user_id: string | null;
  tenant_id: string | null;
  session_id: string | null;
  parent_id: string | null;
  started_at: number;
  updated_at: number;
  waiting_for: Wait[];
  error: RunError | null;
  records_events: boolean;
  retry_of: string | null;
  retried_as: string | null;
}

export interface RunDetails extends RunSummary {
  data: JsonObject;
  output: Json;
  tokens: number;
  usd: number;
  duration: number;
  trust: string;
  version: string | null;
  queue: string | null;
  questions: Item[];
  signals: { name: string; payload: Json; at: number; consumed: boolean }[];
  files: string[];
}

export interface AcceptedRun {
  run_id: string;
  session_id: string | null;
}

export interface RunResult {
  status: "completed" | "failed";
  output: Json;
  agent: string;
  error: RunError | null;
  usage: { input_tokens: number; output_tokens: number; usd: number };
}

export type RunEvent = { id: number; agent: string; depth?: number } & (
  | { type: "text" | "reasoning"; text: string; message_id?: string }
  | { type: "partial_output"; output: Json; message_id: string }
  | { type: "text_reset"; message_id: string }
  | { type: "tool_call"; call_id: string; tool: string; arguments: JsonObject }
  | { type: "tool_result"; call_id: string; tool: string; output: Json; error: string | null }
  | { type: "decision"; kind: string; choice: string; reason: string }
  | { type: "paused"; pending: PendingItem[] }
  | { type: "result"; result: RunResult }
  | { type: "run_started" | "agent_started" | "agent_finished" }
);

export interface AgentSummary {
  name: string;
  description: string;
  version: string;
  capabilities: { name: string; description: string }[];
  design: string;
  state: string;
  tool_count: number;
  examples: string[];
}

export interface PanelSummary {
  title: string;
  empty: string;
  input_label: string | null;
  needs_input: boolean;
}

export interface AgentDetails extends AgentSummary {
  tools: { name: string; description: string; parameters: string[]; traits: string[] }[];
  tool_sources: string[];
  panels: PanelSummary[];
  has_hidden_panels: boolean;
}

export interface PanelContent {
  notes: string[];
  rows: JsonObject[];
  is_cut_short: boolean;
}

export interface Spending {
  input_tokens: number;
  output_tokens: number;
  usd: number;
  calls: number;
}

export interface UsageReport {
  total: Spending;
  periods: Spending[];
  agents: Record<string, Spending>;
  models: Record<string, Spending>;
}

export interface Schedule {
  name: string;
  agent: string;
  prompt: string;
  cron: string | null;
  timezone: string | null;
  every: number | null;
  next_at: number;
  last_run_id: string | null;
}

export interface Workload {
  queues: { name: string; waiting: number; running: number; oldest_at: number | null }[];
  is_cut_short: boolean;
  schedules: Schedule[];
}
