import type { RunDetails } from "../api/types";
import { Details } from "../inbox/answers";
import { Answer, Question } from "../inbox/Question";
import { ownerOf, titleOf } from "../inbox/wording";
import { formatCount, formatDuration, formatUsd, humanize, shorten, shortId } from "../lib/format";
import { DEFAULT_INTERVAL, useGet } from "../lib/live";
import { href, navigate } from "../lib/router";
import { TraceViewer } from "../trace/TraceViewer";
import type { StepTree } from "../trace/tree";
import { Badge } from "../ui/Badge";
import { Card, PageHeader, Table } from "../ui/layout";
import { Loaded } from "../ui/states";
import { Facts, RunLink, Time, Value } from "../ui/values";
import { RunActions } from "./RunActions";
import { hasEnded, StatusBadge, StatusCallout } from "./status";

const MAX_TITLE = 120;
const ONCE_IT_HAS_ENDED = 15_000;

/** A trace cannot show this, since a later attempt or another process may add to it. */
function hasEndedByItsSteps({ source, spans }: StepTree): boolean {
  return source === "journal" && spans[0]?.duration != null;
}

export function RunPage({ id }: { id: string }) {
  const live = useGet<RunDetails>("console/api/run", { id }, (run) =>
    hasEnded(run) ? ONCE_IT_HAS_ENDED : DEFAULT_INTERVAL,
  );
  const steps = useGet<StepTree>("console/api/steps", { id }, (tree) =>
    hasEndedByItsSteps(tree) ? Infinity : DEFAULT_INTERVAL,
  );

  return (
    <div class="page">
      <Loaded live={live}>
        {(run) => (
          <>
            <Summary run={run} />
            <Card title="Steps">
              <Loaded live={steps}>{(tree) => <Steps tree={tree} run={run} />}</Loaded>
            </Card>
            <Answers run={run} />
            <Signals run={run} />
          </>
        )}
      </Loaded>
    </div>
  );
}

function Summary({ run }: { run: RunDetails }) {
  const open = hasEnded(run) ? [] : run.questions.filter((item) => !item.decision);
  const hasMoreInput =
    run.prompt.length > MAX_TITLE || Object.keys(run.data).length > 0 || run.files.length > 0;
  const session = run.session_id;
  return (
    <>
      <PageHeader
        back={["Runs", href("runs")]}
        title={shorten(run.prompt.trim(), MAX_TITLE) || "A task with no prompt"}
        badge={<StatusBadge run={run} />}
        subtitle={<span class="mono">{run.run_id}</span>}
      >
        <RunActions runs={[run]} onDone={([retry]) => retry && navigate(href("runs", retry))} />
      </PageHeader>
      <StatusCallout run={run} />
      <div class="card padded">
        <Facts
          facts={[
            [
              "Agent",
              <a key="agent" href={href("runs", null, { agent: run.agent })}>
                {run.agent}
              </a>,
            ],
            ["For", ownerOf(run)],
            ["Started", <Time key="started" at={run.started_at} />],
            ["Working time", run.duration > 0 && formatDuration(run.duration)],
            ["Tokens", formatCount(run.tokens)],
            ["Cost", formatUsd(run.usd)],
            ["Queue", run.queue],
            ["Trust", run.trust !== "trusted" && humanize(run.trust)],
            [
              "Session",
              session && (
                <a class="mono" href={href("runs", null, { session_id: session })} title={session}>
                  {shortId(session)}
                </a>
              ),
            ],
            ["Part of", run.parent_id && <RunLink id={run.parent_id} />],
            ["Retry of", run.retry_of && <RunLink id={run.retry_of} />],
          ]}
        />
      </div>
      {open.map((item) => (
        <Question key={item.id} item={item} isInPlace />
      ))}
      {hasMoreInput && (
        <Card title="Task">
          <div class="padded stack bounded">
            {run.prompt.length > MAX_TITLE && <p class="text">{run.prompt}</p>}
            {Object.keys(run.data).length > 0 && <Value value={run.data} />}
            {run.files.length > 0 && <p class="soft">Attached: {run.files.join(", ")}</p>}
          </div>
        </Card>
      )}
      {run.output !== null && (
        <Card title={run.status === "completed" ? "Output" : "Output so far"}>
          <div class="padded bounded">
            <Value value={run.output} />
          </div>
        </Card>
      )}
    </>
  );
}

function Steps({ tree, run }: { tree: StepTree; run: RunDetails }) {
  const lacksTimes = tree.source === "journal" && !run.records_events && !run.parent_id;
  return (
    <>
      <TraceViewer tree={tree} addressOfRun={(id) => href("runs", id)} />
      {lacksTimes && (
        <footer class="hint">
          The timing of calls and the reasons for decisions are kept only for a run that records its
          events, or if the server keeps traces.
        </footer>
      )}
    </>
  );
}

function Answers({ run }: { run: RunDetails }) {
  const answered = run.questions.filter((item) => item.decision);
  return answered.length ? (
    <Card title="Answers">
      {answered.map((item) => (
        <div key={item.id} class="padded stack answer">
          <p class="text">
            <strong>{titleOf(item)}</strong>{" "}
            {item.kind !== "escalation" && <span class="soft">{item.reason}</span>}
          </p>
          <Details item={item} />
          {item.decision && <Answer item={item} decision={item.decision} />}
        </div>
      ))}
    </Card>
  ) : null;
}

function Signals({ run }: { run: RunDetails }) {
  return run.signals.length ? (
    <Card title="Signals">
      <Table columns={["Name", "Payload", "Sent", "Status"]}>
        {[...run.signals.entries()].map(([position, signal]) => (
          <tr key={position}>
            <td>{signal.name}</td>
            <td>
              <Value value={signal.payload} />
            </td>
            <td class="nowrap">
              <Time at={signal.at} />
            </td>
            <td>
              <Badge
                status={signal.consumed ? "completed" : ""}
                label={signal.consumed ? "Received" : "Not read yet"}
              />
            </td>
          </tr>
        ))}
      </Table>
    </Card>
  ) : null;
}
