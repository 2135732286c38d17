import { isObject, parseJson, tryParseJson } from "./json";
import { getToken } from "./token";

// The page is at `/console`, under whatever path the application is mounted on.
const ROOT = new URL(".", location.href);
const TIMEOUT = 60_000;

export type Query = Record<string, string | number | boolean | null | undefined>;

/** A request that failed. Its status is 0 if the server could not be reached. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

/** Gets the event `refused` whenever the server does not accept the credentials. */
export const credentials = new EventTarget();

export function toSearch(query: Query): string {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return search.size ? `?${search}` : "";
}

export function runPath(runId: string): string {
  return `v1/runs/${encodeURIComponent(runId)}`;
}

/** A random id, which makes a request safe to send again. */
export function newId(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(10));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

function unreachable(): never {
  throw new ApiError(0, "The server cannot be reached. Check your connection.");
}

export async function request(path: string, options: RequestInit): Promise<Response> {
  const token = getToken();
  const headers: Record<string, string> = {};
  // A header cannot hold other characters, so such a token can only be wrong.
  if (token && /^[ -~]+$/.test(token)) headers.Authorization = `Bearer ${token}`;
  if (options.body) headers["Content-Type"] = "application/json";
  const url = new URL(path, ROOT);
  const reply = await fetch(url, { ...options, headers, cache: "no-store" }).catch(unreachable);
  if (reply.ok) return reply;
  if (reply.status === 401 && token === getToken()) credentials.dispatchEvent(new Event("refused"));
  const body = tryParseJson(await reply.text().catch(unreachable));
  const detail = isObject(body) && typeof body.detail === "string" ? body.detail : null;
  throw new ApiError(reply.status, detail ?? `The server answered with status ${reply.status}.`);
}

async function exchange<T>(path: string, options: RequestInit): Promise<T> {
  const reply = await request(path, { ...options, signal: AbortSignal.timeout(TIMEOUT) });
  return parseJson(await reply.text().catch(unreachable)) as T;
}

export function get<T>(path: string, query: Query = {}): Promise<T> {
  return exchange(path + toSearch(query), {});
}

export function post<T>(path: string, body?: unknown, query: Query = {}): Promise<T> {
  return exchange(path + toSearch(query), { method: "POST", body: JSON.stringify(body) });
}
