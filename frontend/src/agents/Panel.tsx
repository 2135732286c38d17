// A table that a plugin supplies as data. See `Panel` in agentkit.plugin.
import { useState } from "preact/hooks";
import { post } from "../api/client";
import { asText, type Json } from "../api/json";
import type { PanelContent, PanelSummary } from "../api/types";
import { humanize } from "../lib/format";
import { useLive, useSubmit } from "../lib/live";
import { Badge } from "../ui/Badge";
import { Card, Table } from "../ui/layout";
import { Loaded, Problem } from "../ui/states";
import { RunLink, Time } from "../ui/values";

const HEADINGS = new Map([
  ["run_id", "Run"],
  ["at", "When"],
]);

export function Panel({ agent, panel }: { agent: string; panel: PanelSummary }) {
  const [typed, setTyped] = useState("");
  const [text, setText] = useState("");
  const [answer, setAnswer] = useState<PanelContent>();
  const { isBusy, error, submit } = useSubmit();
  const read = (text: string) =>
    post<PanelContent>("console/api/panel", { agent, title: panel.title, text });
  const live = useLive(panel.needs_input ? null : text, () => read(text), 3000);

  function onSubmit(event: Event) {
    event.preventDefault();
    if (!panel.needs_input) setText(typed.trim());
    else if (typed.trim()) submit(async () => setAnswer(await read(typed)));
  }

  const form = panel.input_label && (
    <form class="panel-form" onSubmit={onSubmit}>
      <input
        aria-label={panel.input_label}
        placeholder={panel.input_label}
        value={typed}
        onInput={(event) => setTyped(event.currentTarget.value)}
      />
      <button type="submit" aria-busy={isBusy}>
        {panel.needs_input ? "Try" : "Show"}
      </button>
    </form>
  );
  return (
    <Card title={panel.title} aside={form}>
      <Problem message={error} />
      {panel.needs_input ? (
        <div role="status">
          <Content content={error ? undefined : answer} empty={panel.empty} />
        </div>
      ) : (
        <Loaded live={live}>
          {(content) => <Content content={content} empty={panel.empty} />}
        </Loaded>
      )}
    </Card>
  );
}

function Content({ content, empty }: { content?: PanelContent; empty: string }) {
  const { notes = [], rows = [] } = content ?? {};
  if (!notes.length && !rows.length) return <p class="padded soft">{empty}</p>;
  // A column that is empty in every row is left out.
  const names = [...new Set(rows.flatMap(Object.keys))].filter((name) =>
    rows.some((row) => row[name] != null),
  );
  return (
    <>
      {notes.length > 0 && <p class="padded text bounded">{notes.join("\n")}</p>}
      {rows.length > 0 && (
        <Table columns={names.map((name) => HEADINGS.get(name) ?? humanize(name))}>
          {[...rows.entries()].map(([position, row]) => (
            <tr key={position}>
              {names.map((name) => (
                <td key={name}>
                  <Cell name={name} value={row[name] ?? null} />
                </td>
              ))}
            </tr>
          ))}
        </Table>
      )}
      {content?.is_cut_short && (
        <footer class="hint">Only the first {rows.length} rows are shown.</footer>
      )}
    </>
  );
}

function Cell({ name, value }: { name: string; value: Json }) {
  if (value === null) return null;
  if (name === "run_id" && typeof value === "string") return <RunLink id={value} />;
  if (name === "status" && typeof value === "string") return <Badge status={value} />;
  if (name === "at" && typeof value === "number") return <Time at={value} />;
  const text = asText(value);
  return (
    <span
      class={`text ${typeof value === "object" ? "mono" : ""} ${text.length > 40 ? "prose" : "nowrap"}`}
    >
      {text}
    </span>
  );
}
