import { get } from "../api/client";
import type { Spending, UsageReport } from "../api/types";
import { formatCount, formatShortCount, formatUsd, now } from "../lib/format";
import { useLive } from "../lib/live";
import { href } from "../lib/router";
import { Card, PageHeader, Table, Tabs } from "../ui/layout";
import { Empty, Loaded } from "../ui/states";
import { BarChart } from "./BarChart";
import { QueuesAndSchedules } from "./QueuesAndSchedules";

const RANGES = [
  { id: "1h", label: "Hour", seconds: 120, periods: 30 },
  { id: "24h", label: "24 hours", seconds: 3600, periods: 24 },
  { id: "7d", label: "7 days", seconds: 6 * 3600, periods: 28 },
  { id: "30d", label: "30 days", seconds: 86_400, periods: 30 },
] as const;
const TIME = { hour: "2-digit", minute: "2-digit" } as const;
const DATE = { month: "short", day: "numeric" } as const;

type Range = (typeof RANGES)[number];
type Report = UsageReport & { since: number };

async function loadReport({ seconds, periods }: Range): Promise<Report> {
  const offset = new Date().getTimezoneOffset() * 60; // so that a day begins at local midnight
  const since = (Math.floor((now() - offset) / seconds) + 1 - periods) * seconds + offset;
  return { ...(await get<UsageReport>("console/api/usage", { since, seconds, periods })), since };
}

export function UsagePage({ query }: { query: URLSearchParams }) {
  const range = RANGES.find(({ id }) => id === query.get("range")) ?? RANGES[1];
  const live = useLive(range.id, () => loadReport(range), 5000);
  return (
    <div class="page">
      <PageHeader
        title="Usage"
        subtitle="What the agents have spent, and the work that is lined up."
      >
        <Tabs
          label="Period"
          tabs={RANGES.map(({ id, label }) => ({
            label,
            address: href("usage", null, { range: id }),
            isCurrent: id === range.id,
          }))}
        />
      </PageHeader>
      <Loaded live={live}>
        {(report) =>
          report.total.calls ? (
            <Spent report={report} range={range} />
          ) : (
            <div class="card">
              <Empty icon="usage" title="Nothing was spent in this period">
                <p>Model calls and charges appear here as they are made.</p>
              </Empty>
            </div>
          )
        }
      </Loaded>
      <QueuesAndSchedules />
    </div>
  );
}

function Spent({ report, range }: { report: Report; range: Range }) {
  const { total } = report;
  const barsOf = (valuesOf: (spending: Spending) => number[]) =>
    report.periods.map((spending, at) => {
      const start = new Date((report.since + at * range.seconds) * 1000);
      return {
        label: start.toLocaleString(undefined, range.seconds > 3600 ? DATE : TIME),
        title: `From ${start.toLocaleString(undefined, { ...DATE, ...TIME })}`,
        values: valuesOf(spending),
      };
    });
  const figures = {
    Cost: formatUsd(total.usd),
    "Input tokens": formatCount(total.input_tokens),
    "Output tokens": formatCount(total.output_tokens),
    "Calls and charges": formatCount(total.calls),
  };
  return (
    <>
      <dl class="figures">
        {Object.entries(figures).map(([name, value]) => (
          <div key={name} class="card padded">
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
      </dl>
      <div class="columns">
        <Card title="Tokens">
          <BarChart
            name="Tokens over time"
            series={["Input", "Output"]}
            bars={barsOf((each) => [each.input_tokens, each.output_tokens])}
            formatValue={formatCount}
            formatTick={formatShortCount}
            minimum={10}
          />
        </Card>
        <Card title="Cost">
          <BarChart
            name="Cost over time"
            series={["US dollars"]}
            bars={barsOf((each) => [each.usd])}
            formatValue={formatUsd}
            formatTick={formatUsd}
            minimum={0.001}
          />
        </Card>
        <Breakdown what="Agent" spent={report.agents} />
        <Breakdown what="Model" spent={report.models} />
      </div>
    </>
  );
}

function Breakdown({ what, spent }: { what: string; spent: Record<string, Spending> }) {
  const tokensOf = (each: Spending) => each.input_tokens + each.output_tokens;
  const rows = Object.entries(spent).sort(
    ([, a], [, b]) => b.usd - a.usd || tokensOf(b) - tokensOf(a),
  );
  const numbers = ["Calls", "Tokens", "Cost"];
  return (
    <Card title={`By ${what.toLowerCase()}`}>
      <Table columns={[what, ...numbers]} numbers={numbers}>
        {rows.map(([name, each]) => (
          <tr key={name}>
            <td>{name}</td>
            <td class="number">{formatCount(each.calls)}</td>
            <td class="number">{formatCount(tokensOf(each))}</td>
            <td class="number">{formatUsd(each.usd)}</td>
          </tr>
        ))}
      </Table>
    </Card>
  );
}
