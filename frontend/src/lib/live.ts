// Keeps what a view shows up to date.
import { useEffect, useRef, useState } from "preact/hooks";
import { ApiError, get, messageOf, type Query, toSearch } from "../api/client";

const DEFAULT_INTERVAL = 2000;
const RETRY_INTERVAL = 3000;
// A slow request is repeated less often, so that one view takes at most a tenth of the server.
const REST_FACTOR = 9;
const changes = new EventTarget();

export interface Live<T> {
  /** The latest data. It stays if a later request fails. */
  data?: T;
  error?: ApiError;
}

/** Make every view load its data again now. */
export function refreshAll(): void {
  changes.dispatchEvent(new Event("change"));
}

/**
 * Call `load` now and then every `interval` milliseconds, for as long as the tab is visible.
 * A new `key` discards the data. With a null key, nothing is loaded.
 */
export function useLive<T>(
  key: string | null,
  load: () => Promise<T>,
  interval = DEFAULT_INTERVAL,
): Live<T> {
  const [state, setState] = useState<Live<T> & { key?: string }>({});
  const latestLoad = useRef(load);
  latestLoad.current = load;

  useEffect(() => {
    if (key === null) return;
    let timer: number | undefined;
    let turn = 0;
    const refresh = async () => {
      clearTimeout(timer);
      const [ownTurn, began] = [++turn, performance.now()];
      let outcome: Live<T>;
      try {
        outcome = { data: await latestLoad.current() };
      } catch (error) {
        outcome = { error: error instanceof ApiError ? error : new ApiError(0, messageOf(error)) };
      }
      if (ownTurn !== turn) return;
      const isGone = outcome.error?.status === 404;
      setState((old) => ({
        key,
        data: old.key === key && !isGone ? old.data : undefined,
        ...outcome,
      }));
      const rest = Math.max(interval, (performance.now() - began) * REST_FACTOR);
      const delay = outcome.error ? RETRY_INTERVAL : rest;
      const isOver = outcome.error?.status === 401 || !Number.isFinite(delay);
      if (!isOver) timer = setTimeout(refreshIfVisible, delay);
    };
    const refreshIfVisible = () => document.hidden || refresh();
    refresh();
    changes.addEventListener("change", refresh);
    document.addEventListener("visibilitychange", refreshIfVisible);
    return () => {
      turn++;
      clearTimeout(timer);
      changes.removeEventListener("change", refresh);
      document.removeEventListener("visibilitychange", refreshIfVisible);
    };
  }, [key, interval]);

  return state.key === key ? state : {};
}

export function useGet<T>(path: string | null, query: Query = {}, interval?: number): Live<T> {
  return useLive(path && path + toSearch(query), () => get<T>(path ?? "", query), interval);
}

/** Run one request at a time on a person's behalf, and keep its error for them to read. */
export function useSubmit() {
  const [state, setState] = useState<{ isBusy: boolean; error?: string }>({ isBusy: false });
  const isRunning = useRef(false);
  async function submit(work: () => Promise<unknown>): Promise<void> {
    if (isRunning.current) return;
    isRunning.current = true;
    setState({ isBusy: true });
    try {
      await work();
      setState({ isBusy: false });
    } catch (error) {
      setState({ isBusy: false, error: messageOf(error) });
    } finally {
      isRunning.current = false;
    }
  }
  return { ...state, submit };
}
