// Reads a run's server-sent events. The browser's own EventSource cannot send a token.
import { ApiError, request, runPath } from "./client";
import { parseJson } from "./json";
import type { RunEvent } from "./types";

const RECONNECT_DELAY = 1000;

async function* batchesIn(reply: Response): AsyncGenerator<RunEvent[]> {
  const reader = reply.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (reader) {
    const { value, done } = await reader.read();
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop() ?? "";
    const data = lines.filter((line) => line.startsWith("data: "));
    if (data.length) yield data.map((line) => parseJson(line.slice(6)) as unknown as RunEvent);
  }
}

/** Pass on every event once, reconnecting as needed, until the run ends or `signal` aborts. */
export async function watchRun(
  runId: string,
  onEvents: (events: RunEvent[]) => void,
  signal: AbortSignal,
): Promise<void> {
  let after = 0;
  while (!signal.aborted) {
    // A browser allows six connections to a server, so a hidden tab must not hold one.
    const connection = new AbortController();
    const hangUp = () => connection.abort();
    signal.addEventListener("abort", hangUp, { signal: connection.signal });
    document.addEventListener("visibilitychange", hangUp, { signal: connection.signal });
    try {
      if (!document.hidden) {
        const path = `${runPath(runId)}/events?after=${after}`;
        for await (const events of batchesIn(await request(path, { signal: connection.signal }))) {
          onEvents(events);
          after = events.at(-1)?.id ?? after;
          if (events.at(-1)?.type === "result") return;
        }
      }
    } catch (error) {
      if (error instanceof ApiError && [403, 404, 409].includes(error.status)) throw error;
    } finally {
      hangUp();
    }
    await new Promise((done) => setTimeout(done, RECONNECT_DELAY));
  }
}
