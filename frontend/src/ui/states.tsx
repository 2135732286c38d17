// What a view shows while it loads, when it has nothing, and when something went wrong.
import type { ComponentChildren } from "preact";
import { type Live, refreshAll } from "../lib/live";
import type { Tone } from "./Badge";
import { Icon, type IconName } from "./Icon";

interface EmptyProps {
  icon: IconName;
  title: string;
  children?: ComponentChildren;
}

export function Empty({ icon, title, children }: EmptyProps) {
  return (
    <div class="empty">
      <Icon name={icon} />
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Loading() {
  return (
    <div class="loading" role="status" aria-label="Loading">
      <i />
      <i />
      <i />
    </div>
  );
}

const ICONS: Record<Tone, IconName> = {
  good: "check",
  bad: "alert",
  wait: "clock",
  active: "runs",
  plain: "clock",
};

export function Callout({ tone, children }: { tone: Tone; children: ComponentChildren }) {
  return (
    <div class={`callout ${tone}`}>
      <Icon name={ICONS[tone]} />
      <div>{children}</div>
    </div>
  );
}

export function Problem({ message }: { message?: string }) {
  return message ? (
    <div role="alert">
      <Callout tone="bad">{message}</Callout>
    </div>
  ) : null;
}

interface LoadedProps<T> {
  live: Live<T>;
  children: (data: T) => ComponentChildren;
}

/** Show the data once it is there. If it later goes stale, the shell says so. */
export function Loaded<T>({ live: { data, error }, children }: LoadedProps<T>) {
  if (data !== undefined) {
    const isOwnProblem = error && ![0, 401].includes(error.status);
    return (
      <>
        {isOwnProblem && <Problem message={`This may be out of date. ${error.message}`} />}
        {children(data)}
      </>
    );
  }
  if (!error) return <Loading />;
  return (
    <Empty icon="alert" title={error.status === 404 ? "Not found" : "This could not be loaded"}>
      <p role="alert">{error.message}</p>
      <button type="button" onClick={refreshAll}>
        Try again
      </button>
    </Empty>
  );
}
