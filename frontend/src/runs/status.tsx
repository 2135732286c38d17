// A run's status in plain words.
import type { RunDetails, RunStatus, RunSummary, Wait } from "../api/types";
import { formatMoment, formatRelative } from "../lib/format";
import { Badge, toneOf } from "../ui/Badge";
import { Callout } from "../ui/states";
import { RunLink } from "../ui/values";

export const STATUSES: Record<RunStatus, string> = {
  running: "Running",
  paused: "Waiting",
  queued: "Queued",
  blocked: "Blocked",
  undoing: "Undoing",
  failed: "Failed",
  cancelled: "Cancelled",
  completed: "Completed",
};

export function hasEnded({ status }: RunSummary): boolean {
  return status === "completed" || status === "failed" || status === "cancelled";
}

export function StatusBadge({ run }: { run: RunSummary }) {
  return <Badge status={run.status} label={STATUSES[run.status]} />;
}

function nameOf({ kind, name }: Wait): string {
  return { person: "a person", timer: "a timer", signal: `the signal “${name}”` }[kind];
}

/** One line on why a run has not completed, or an empty one. */
export function statusNote(run: RunSummary): string {
  const waits = [...new Set(run.waiting_for.map(nameOf))];
  if (waits.length) return `Waiting for ${waits.join(" and ")}`;
  if (run.retried_as) return "It was retried.";
  return run.status === "cancelled" ? "" : (run.error?.message ?? "");
}

function describeWait(wait: Wait): string {
  const until = wait.until && `${formatRelative(wait.until)} (${formatMoment(wait.until)})`;
  if (wait.kind === "timer") return `Its timer is due ${until}.`;
  const subject = wait.kind === "person" ? "an answer" : nameOf(wait);
  return until ? `The wait for ${subject} ends ${until} at the latest.` : "";
}

function explain(run: RunDetails): [headline: string, advice: string] {
  switch (run.status) {
    case "running":
      return ["This run is working.", ""];
    case "queued":
      return [
        run.queue
          ? `This run is waiting for a place in the queue “${run.queue}”.`
          : "This run has yet to begin.",
        "It begins when it is its turn, in a process that has its agent started.",
      ];
    case "paused": {
      const isAnswered = ({ name }: Wait) =>
        run.questions.some((item) => item.id === name && item.decision);
      if (run.waiting_for.length && run.waiting_for.every(isAnswered)) {
        return [
          "This run has its answer.",
          "It goes on when a process that has its agent resumes it.",
        ];
      }
      const details = new Set(run.waiting_for.map(describeWait));
      return [`${statusNote(run) || "This run is paused"}.`, [...details].join(" ").trim()];
    }
    case "blocked":
      return [
        "This run is blocked, because the code no longer matches what the run has already done.",
        `Nothing is lost. It goes on once matching code is running${
          run.version ? `. It began under version ${run.version} of its agent` : ""
        }. This is what diverged:`,
      ];
    case "undoing":
      return [
        "This run did not finish, and is reversing what it did.",
        run.waiting_for.some(({ kind }) => kind === "person") ? "It needs an answer to go on." : "",
      ];
    case "failed":
      return ["This run failed.", ""];
    case "cancelled":
      return ["This run was cancelled.", ""];
    case "completed":
      return ["This run completed.", ""];
  }
}

export function StatusCallout({ run }: { run: RunDetails }) {
  const [headline, advice] = explain(run);
  return (
    <Callout tone={toneOf(run.status)}>
      <p>
        <strong>{headline}</strong> {advice}
        {run.retried_as && (
          <>
            It was retried as <RunLink id={run.retried_as} />.
          </>
        )}
      </p>
      {run.error && run.status !== "cancelled" && (
        <pre>
          {run.error.type}: {run.error.message}
        </pre>
      )}
    </Callout>
  );
}
