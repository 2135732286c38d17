import { useEffect, useState } from "preact/hooks";
import { messageOf } from "../api/client";
import { watchRun } from "../api/events";
import { asText } from "../api/json";
import type { RunDetails, RunSummary } from "../api/types";
import { QuestionById } from "../inbox/Question";
import { formatUsd, humanize, plural, shorten } from "../lib/format";
import { DEFAULT_INTERVAL, refreshAll, useGet } from "../lib/live";
import { href } from "../lib/router";
import { hasEnded, STATUSES, statusNote } from "../runs/status";
import { Badge } from "../ui/Badge";
import { Icon } from "../ui/Icon";
import { Callout, Problem } from "../ui/states";
import { Value } from "../ui/values";
import { addEvents, type Part, type ToolPart, type Transcript, wasStreamed } from "./transcript";

const DECISIONS = new Map([
  ["route", "Routed to"],
  ["handoff", "Handed over to"],
  ["plan", "Chose the plan"],
  ["award", "Awarded to"],
]);

function useTranscript({ run_id, records_events }: RunSummary) {
  const [transcript, setTranscript] = useState<Transcript>({ parts: [] });
  const [error, setError] = useState<string>();
  useEffect(() => {
    if (!records_events) return;
    const watching = new AbortController();
    watchRun(
      run_id,
      (events) => setTranscript((old) => addEvents(old, events)),
      watching.signal,
    ).catch((caught) => setError(messageOf(caught)));
    return () => watching.abort();
  }, [run_id, records_events]);
  return { transcript, error };
}

/** One message, and everything that the run did in reply. */
export function Turn({ run }: { run: RunSummary }) {
  const { transcript, error } = useTranscript(run);
  const { parts, result } = transcript;
  const { data: details } = useGet<RunDetails>("console/api/run", { id: run.run_id }, (latest) =>
    latest.records_events || hasEnded(latest) ? Infinity : DEFAULT_INTERVAL,
  );
  const isListedAsOpen = !!result && !hasEnded(run);
  useEffect(() => {
    if (isListedAsOpen) refreshAll();
  }, [isListedAsOpen]);

  const output = run.records_events ? result?.output : details?.output;
  const failure = result ? result.error : run.error;
  const isOpen = !result && !hasEnded(run);
  const tokens = result ? result.usage.input_tokens + result.usage.output_tokens : 0;
  return (
    <li class="turn">
      <div class="bubble">
        {run.prompt && <p class="text">{run.prompt}</p>}
        {details && Object.keys(details.data).length > 0 && <Value value={details.data} />}
        {details?.files.map((name) => (
          <span key={name} class="chip">
            <Icon name="file" />
            {name}
          </span>
        ))}
      </div>
      {parts.map((part) => (
        <PartView key={part.key} part={part} isOpen={isOpen} />
      ))}
      {output != null && !wasStreamed(transcript) && (
        <div class="reply">
          <span class="speaker">{result?.agent ?? run.agent}</span>
          <Value value={output} />
        </div>
      )}
      {failure && (
        <Callout tone={failure.type === "RunCancelled" ? "plain" : "bad"}>
          <span class="text">{failure.type === "RunCancelled" ? "Stopped." : failure.message}</span>
        </Callout>
      )}
      <Problem message={error} />
      <p class="turn-footer hint">
        {isOpen && (
          <Badge
            status={run.status}
            label={run.status === "paused" ? statusNote(run) : STATUSES[run.status]}
          />
        )}
        {tokens > 0 && <span>{plural(tokens, "token")}</span>}
        {!!result?.usage.usd && <span>{formatUsd(result.usage.usd)}</span>}
        <a href={href("runs", run.run_id)}>Open the run</a>
      </p>
    </li>
  );
}

function PartView({ part, isOpen }: { part: Part; isOpen: boolean }) {
  switch (part.type) {
    case "text":
    case "partial_output":
      return (
        <div class="reply">
          <span class="speaker">{part.agent}</span>
          <Value value={"text" in part ? part.text : part.output} />
        </div>
      );
    case "reasoning":
      return (
        <details class="activity">
          <summary>Reasoning</summary>
          <p class="text soft">{part.text}</p>
        </details>
      );
    case "tool":
      return <ToolCall part={part} isOpen={isOpen} />;
    case "decision":
      return (
        <p class="decision">
          <Icon name="route" />
          <span>
            {DECISIONS.get(part.kind) ?? `${humanize(part.kind)}:`} <strong>{part.choice}</strong>
            {part.reason && <span class="soft"> · {part.reason}</span>}
          </span>
        </p>
      );
    case "question":
      return <QuestionById id={part.key} isInPlace />;
  }
}

function ToolCall({
  part: { tool, outcome, ...part },
  isOpen,
}: {
  part: ToolPart;
  isOpen: boolean;
}) {
  const status = outcome
    ? outcome.error
      ? "failed"
      : "completed"
    : isOpen
      ? "pending"
      : "unfinished";
  return (
    <details class="activity">
      <summary>
        <Icon name="tool" />
        <strong class="mono">{tool}</strong>
        <span class="clip mono soft">{shorten(asText(part.arguments), 200)}</span>
        <Badge status={status} />
      </summary>
      <Value
        value={{
          arguments: part.arguments,
          ...(outcome && (outcome.error ? { error: outcome.error } : { output: outcome.output })),
        }}
      />
    </details>
  );
}
