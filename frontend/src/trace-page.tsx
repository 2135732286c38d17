// The page that `agentkit trace --html` writes.
import { render } from "preact";
import { formatCount, formatDuration, formatMoment, formatUsd } from "./lib/format";
import { TraceViewer } from "./trace/TraceViewer";
import { buildTimeline } from "./trace/timeline";
import { coloursOfAgents, orderAsTree, runIdOf, type StepTree, totalOf } from "./trace/tree";
import { Badge } from "./ui/Badge";

function TracePage({ tree }: { tree: StepTree }) {
  const steps = orderAsTree(tree);
  const first = steps.find(runIdOf) ?? steps[0];
  if (!first) return <p>The trace is empty.</p>;
  const [runId, title, timeline] = [
    runIdOf(first),
    first.agent ?? first.name,
    buildTimeline(steps),
  ];
  const lastAttempt = tree.spans.findLast((row) => runId && runIdOf(row) === runId) ?? first;
  const usd = totalOf(steps, "usd");
  const totals = Object.entries({
    Time: formatDuration(timeline.active),
    Waited: timeline.gaps.length > 0 && formatDuration(timeline.end - timeline.active),
    Spans: formatCount(steps.length),
    Agents: formatCount(coloursOfAgents(steps).size),
    Tokens: formatCount(totalOf(steps, "tokens")),
    Cost: usd > 0 && formatUsd(usd),
    Errors: formatCount(steps.filter((step) => step.notes.some((note) => note.isError)).length),
  }).filter(([, value]) => value);
  document.title = `${title} · agentkit trace`;
  return (
    <>
      <header>
        <div>
          <h1>
            {title} <Badge status={lastAttempt.status} />
          </h1>
          <p class="soft">
            {runId && `run ${runId} · `}trace {tree.id} · {formatMoment(tree.origin)}
          </p>
        </div>
        <dl>
          {totals.map(([name, value]) => (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{value}</dd>
            </div>
          ))}
        </dl>
      </header>
      <TraceViewer tree={tree} />
    </>
  );
}

const tree = JSON.parse(document.getElementById("trace")?.textContent ?? "");
render(<TracePage tree={tree} />, document.getElementById("app") as Element);
