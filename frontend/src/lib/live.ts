// Keeps what a view shows up to date.
import { useEffect, useRef, useState } from "preact/hooks";
import { ApiError, get, messageOf, type Query, toSearch } from "../api/client";

export const DEFAULT_INTERVAL = 2000;
const RETRY_INTERVAL = 3000;
// A slow request is repeated less often, so that one view takes at most a tenth of the server.
const REST_FACTOR = 9;
const changes = new EventTarget();

/** The milliseconds until the next request. They may depend on the data. Infinity means never. */
type Interval<T> = number | ((data: T) => number);

export interface Live<T> {
  /** The latest data. It stays if a later request fails. */
  data?: T;
  error?: ApiError;
}

function millisecondsOf<T>(interval: Interval<T>, data: T): number {
  return typeof interval === "number" ? interval : interval(data);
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
  interval: Interval<T> = DEFAULT_INTERVAL,
): Live<T> {
  const [state, setState] = useState<Live<T> & { key?: string }>({});
  const latest = useRef({ load, interval });
  latest.current = { load, interval };

  useEffect(() => {
    if (key === null) return;
    let timer: number | undefined;
    let turn = 0;
    let isFinal = false;
    const refresh = async () => {
      if (isFinal) return;
      clearTimeout(timer);
      const [ownTurn, began] = [++turn, performance.now()];
      let outcome: Live<T>;
      try {
        outcome = { data: await latest.current.load() };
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
      const rest = (performance.now() - began) * REST_FACTOR;
      const delay =
        outcome.data === undefined
          ? RETRY_INTERVAL
          : Math.max(millisecondsOf(latest.current.interval, outcome.data), rest);
      isFinal = !Number.isFinite(delay);
      if (!isFinal && outcome.error?.status !== 401) timer = setTimeout(refreshIfVisible, delay);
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
  }, [key]);

  return state.key === key ? state : {};
}

export function useGet<T>(path: string | null, query: Query = {}, interval?: Interval<T>): Live<T> {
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
