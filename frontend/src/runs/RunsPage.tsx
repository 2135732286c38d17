import { useEffect, useState } from "preact/hooks";
import type { Query } from "../api/client";
import type { AgentSummary, Page, RunSummary, Session } from "../api/types";
import { ownerOf } from "../inbox/wording";
import { shorten, shortId } from "../lib/format";
import { useGet } from "../lib/live";
import { href, navigate } from "../lib/router";
import { PageHeader, Tabs } from "../ui/layout";
import { Empty, Loaded } from "../ui/states";
import { Time } from "../ui/values";
import { RunActions } from "./RunActions";
import { STATUSES, StatusBadge, statusNote } from "./status";

const PAGE_SIZE = 50;
const FILTERS = [
  "status",
  "agent",
  "waiting_for",
  "user_id",
  "tenant_id",
  "session_id",
  "children",
];

type Filters = Record<string, string | null>;

export function RunsPage({ query, session }: { query: URLSearchParams; session: Session }) {
  const filters: Filters = Object.fromEntries(FILTERS.map((name) => [name, query.get(name)]));
  const { children, ...sent } = filters;
  const after = query.get("after");
  const live = useGet<Page<RunSummary>>("v1/runs", {
    ...sent,
    after,
    roots_only: !children,
    limit: PAGE_SIZE,
  });
  const isFiltered = Object.values(sent).some(Boolean);
  const addressWith = (changes: Query) => href("runs", null, { ...filters, ...changes });
  const statuses = [["", "All"], ...Object.entries(STATUSES)];

  return (
    <div class="page">
      <PageHeader title="Runs" subtitle="Every task that an agent was given, newest first.">
        <GoToRun />
      </PageHeader>
      <Tabs
        label="Status"
        tabs={statuses.map(([status, label = ""]) => ({
          label,
          address: addressWith({ status }),
          isCurrent: status === (filters.status ?? ""),
        }))}
      />
      <FilterBar
        filters={filters}
        hasTenants={!session.tenant_id}
        onChange={(changes) => navigate(addressWith(changes))}
      />
      <section class="card" aria-label="Runs">
        <Loaded live={live}>
          {({ items }) =>
            items.length ? (
              <RunList key={query.toString()} runs={items} />
            ) : (
              <Empty
                icon="runs"
                title={
                  isFiltered
                    ? "No run matches"
                    : after
                      ? "There are no older runs"
                      : "There are no runs yet"
                }
              >
                {isFiltered && <a href={href("runs")}>Clear the filters</a>}
                {!isFiltered && !after && <a href={href("chat")}>Start one in the chat</a>}
              </Empty>
            )
          }
        </Loaded>
        {(after || live.data?.next) && (
          <footer class="pager">
            {after && <a href={addressWith({})}>Newest</a>}
            {live.data?.next && <a href={addressWith({ after: live.data.next })}>Older runs</a>}
          </footer>
        )}
      </section>
    </div>
  );
}

function GoToRun() {
  const [id, setId] = useState("");
  function onSubmit(event: Event) {
    event.preventDefault();
    if (id.trim()) navigate(href("runs", id.trim()));
  }
  return (
    <form onSubmit={onSubmit}>
      <input
        type="search"
        aria-label="Go to a run by its id"
        placeholder="Go to a run by its id"
        value={id}
        onInput={(event) => setId(event.currentTarget.value)}
      />
    </form>
  );
}

interface FilterBarProps {
  filters: Filters;
  hasTenants: boolean;
  onChange: (changes: Query) => void;
}

function FilterBar({ filters, hasTenants, onChange }: FilterBarProps) {
  const agents = useGet<AgentSummary[]>("console/api/agents", {}, Infinity).data ?? [];
  const text = (name: string, label: string, list?: string) => (
    <TextFilter
      label={label}
      list={list}
      value={filters[name] ?? ""}
      onChange={(value) => onChange({ [name]: value })}
    />
  );
  return (
    <div class="filters">
      {text("agent", "Agent", "agent-names")}
      <datalist id="agent-names">
        {agents.map(({ name }) => (
          <option key={name} value={name} />
        ))}
      </datalist>
      {text("user_id", "User")}
      {hasTenants && text("tenant_id", "Tenant")}
      {text("session_id", "Session")}
      <select
        aria-label="Waiting for"
        value={filters.waiting_for ?? ""}
        onChange={(event) => onChange({ waiting_for: event.currentTarget.value })}
      >
        <option value="">Waiting or not</option>
        <option value="person">Waiting for a person</option>
        <option value="signal">Waiting for a signal</option>
        <option value="timer">Waiting for a timer</option>
      </select>
      <label class="check">
        <input
          type="checkbox"
          checked={!!filters.children}
          onChange={() => onChange({ children: filters.children ? null : 1 })}
        />
        Child runs
      </label>
    </div>
  );
}

interface TextFilterProps {
  label: string;
  list?: string;
  value: string;
  onChange: (value: string) => void;
}

/** The filter applies on Enter or on leaving the box, since it matches only whole values. */
function TextFilter({ label, list, value, onChange }: TextFilterProps) {
  const [text, setText] = useState(value);
  useEffect(() => setText(value), [value]);
  return (
    <input
      aria-label={label}
      placeholder={label}
      list={list}
      value={text}
      onInput={(event) => setText(event.currentTarget.value)}
      onChange={(event) => onChange(event.currentTarget.value.trim())}
    />
  );
}

function RunList({ runs }: { runs: RunSummary[] }) {
  // A selected run stays selected if newer ones push it off the page.
  const [picked, setPicked] = useState<RunSummary[]>([]);
  const isPicked = (run: RunSummary) => picked.some(({ run_id }) => run_id === run.run_id);
  const selected = picked.map((old) => runs.find(({ run_id }) => run_id === old.run_id) ?? old);
  const toggle = (run: RunSummary) =>
    setPicked(
      isPicked(run) ? picked.filter(({ run_id }) => run_id !== run.run_id) : [...picked, run],
    );
  const isAll = runs.every(isPicked);
  return (
    <>
      <table class="runs">
        <thead>
          <tr>
            <th scope="col">
              <input
                type="checkbox"
                aria-label="Select all runs on this page"
                checked={isAll}
                onChange={() => setPicked(isAll ? [] : runs)}
              />
            </th>
            {["Task", "Status", "Agent", "For", "Started"].map((name) => (
              <th key={name} scope="col">
                {name}
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {runs.map((run) => (
            <tr key={run.run_id} class={isPicked(run) ? "selected" : ""}>
              <td>
                <input
                  type="checkbox"
                  aria-label={`Select run ${run.run_id}`}
                  checked={isPicked(run)}
                  onChange={() => toggle(run)}
                />
              </td>
              <td>
                <a class="clip" href={href("runs", run.run_id)}>
                  {shorten(run.prompt.trim(), 200) || "A task with no prompt"}
                </a>
                <span class="clip hint">
                  <span class="mono">{shortId(run.run_id)}</span>
                  {statusNote(run) && ` · ${shorten(statusNote(run), 200)}`}
                </span>
              </td>
              <td>
                <StatusBadge run={run} />
              </td>
              <td class="clip-cell">{run.agent}</td>
              <td class="clip-cell soft">{ownerOf(run)}</td>
              <td class="soft nowrap">
                <Time at={run.started_at} />
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      {selected.length > 0 && (
        <div class="selection actions">
          <strong>{selected.length} selected</strong>
          <RunActions runs={selected} onDone={() => setPicked([])} />
          <button type="button" class="quiet" onClick={() => setPicked([])}>
            Clear
          </button>
        </div>
      )}
    </>
  );
}
