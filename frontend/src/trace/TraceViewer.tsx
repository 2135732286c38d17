// The tree of a run's steps beside a timeline. The console and `agentkit trace --html` share it.
// Only the rows in sight are in the page, so a large run scrolls as fast as a small one.
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { formatCount, formatDuration, plural } from "../lib/format";
import { StepDetails } from "./StepDetails";
import { NOTE_HEIGHT, type Placed, ROW_HEIGHT, StepLine } from "./StepLine";
import { buildTimeline, type Interval } from "./timeline";
import { coloursOfAgents, matchingSteps, orderAsTree, type Step, type StepTree } from "./tree";

const BAND = 200; // The rows are drawn again after each this many pixels of scrolling.
const MAX_LEGEND_ENTRIES = 12;

function placeRows(steps: Step[], wanted: Set<Step> | null, folded: Set<string>): Placed[] {
  const [rows, open]: [Placed[], Set<Step>] = [[], new Set()];
  let top = 0;
  for (const step of steps) {
    if ((wanted && !wanted.has(step)) || (step.above && !open.has(step.above))) continue;
    if (!folded.has(step.id)) open.add(step);
    const height = ROW_HEIGHT + NOTE_HEIGHT * step.notes.length;
    rows.push({ step, top, height });
    top += height;
  }
  return rows;
}

interface Props {
  tree: StepTree;
  addressOfRun?: (id: string) => string;
}

export function TraceViewer({ tree, addressOfRun }: Props) {
  const steps = useMemo(() => orderAsTree(tree), [tree]);
  const timeline = useMemo(() => buildTimeline(steps), [steps]);
  const colours = useMemo(() => coloursOfAgents(steps), [steps]);
  const [search, setSearch] = useState("");
  const [errorsOnly, setErrorsOnly] = useState(false);
  const [folded, setFolded] = useState(new Set<string>());
  const [selectedId, select] = useState<string | null>(null);
  const [zoomed, setZoomed] = useState<Interval | null>(null);
  const [band, setBand] = useState(0);
  const scroller = useRef<HTMLDivElement>(null);

  const rows = useMemo(() => {
    const isFiltered = search || errorsOnly;
    return placeRows(
      steps,
      isFiltered ? matchingSteps(steps, search.toLowerCase(), errorsOnly) : null,
      folded,
    );
  }, [steps, search, errorsOnly, folded]);
  useEffect(() => {
    scroller.current?.scrollTo(0, 0);
    setFolded((old) => (old.size ? new Set() : old));
  }, [search, errorsOnly]);

  const selected = steps.find((step) => step.id === selectedId);
  const view = (zoomed?.map(timeline.toPosition) ?? [0, timeline.length]) as Interval;
  const inSight = ({ top }: Placed) =>
    top > (band - 2) * BAND && top < (band + 2) * BAND + innerHeight;
  const last = rows.at(-1);

  function fold(step: Step, isFolded: boolean) {
    const changed = new Set(folded);
    if (isFolded && step.children.length) changed.add(step.id);
    else changed.delete(step.id);
    setFolded(changed);
  }

  function foldAll() {
    const parents = folded.size ? [] : steps.filter((step) => step.depth && step.children.length);
    setFolded(new Set(parents.map((step) => step.id)));
  }

  function onClick({ target }: MouseEvent) {
    const id = (target as Element).closest(".step")?.id;
    const step = steps.find((each) => `step-${each.id}` === id);
    if (step && (target as Element).matches(".toggle")) fold(step, !folded.has(step.id));
    else if (step) select(step.id);
  }

  function onKeyDown(event: KeyboardEvent) {
    const at = rows.findIndex(({ step }) => step === selected);
    const next =
      rows[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: rows.length - 1 }[event.key] ?? -1];
    if (next && scroller.current) {
      const { scrollTop, clientHeight } = scroller.current;
      const lowest = next.top + next.height + ROW_HEIGHT - clientHeight;
      scroller.current.scrollTop = Math.min(next.top, Math.max(scrollTop, lowest));
      select(next.step.id);
    } else if (event.key === "Escape") select(null);
    else if (selected && /^Arrow(Left|Right)/.test(event.key))
      fold(selected, event.key === "ArrowLeft");
    else return;
    event.preventDefault();
  }

  return (
    <div class="trace">
      <div class="trace-tools">
        <input
          type="search"
          placeholder="Filter steps"
          aria-label="Filter steps"
          value={search}
          onInput={(event) => setSearch(event.currentTarget.value)}
        />
        <label class="check">
          <input type="checkbox" checked={errorsOnly} onChange={() => setErrorsOnly(!errorsOnly)} />
          Errors only
        </label>
        <button type="button" class="small" onClick={foldAll}>
          {folded.size ? "Expand all" : "Collapse all"}
        </button>
        {zoomed && (
          <button type="button" class="small" onClick={() => setZoomed(null)}>
            Reset zoom
          </button>
        )}
        <span class="legend wide">
          {[...colours].slice(0, MAX_LEGEND_ENTRIES).map(([agent, colour]) => (
            <span key={agent} style={{ "--agent": colour }}>
              {agent}
            </span>
          ))}
        </span>
      </div>
      <div class="trace-body">
        <div
          ref={scroller}
          class="trace-scroller"
          role="tree"
          aria-label="Steps"
          aria-activedescendant={selected && `step-${selected.id}`}
          tabIndex={0}
          onScroll={(event) => setBand(Math.floor(event.currentTarget.scrollTop / BAND))}
          onClick={onClick}
          onKeyDown={onKeyDown}
        >
          <div class="line trace-head" aria-hidden="true">
            <span>
              {rows.length < steps.length && `${formatCount(rows.length)} of `}
              {plural(steps.length, "step")}
            </span>
            <span class="number">Time</span>
            <span class="number wide">Tokens</span>
            <span class="number wide">Cost</span>
            <span class="track wide">
              {[0, 0.25, 0.5, 0.75].map((part) => {
                const at = timeline.toTime(view[0] + part * (view[1] - view[0]));
                return (
                  <span key={part} class="tick" style={{ left: `${part * 100}%` }}>
                    {at > 1e-6 ? formatDuration(at) : part ? "" : "0"}
                  </span>
                );
              })}
            </span>
          </div>
          <div class="trace-rows" style={{ height: `${last ? last.top + last.height : 0}px` }}>
            {rows.filter(inSight).map((row) => (
              <StepLine
                key={row.step.id}
                {...row}
                colour={colours.get(row.step.agent)}
                isFolded={folded.has(row.step.id)}
                isSelected={row.step === selected}
                timeline={timeline}
                view={view}
              />
            ))}
          </div>
          {!last && <p class="trace-empty soft">No step matches.</p>}
        </div>
        {selected && (
          <StepDetails
            step={selected}
            addressOfRun={addressOfRun}
            onZoom={() =>
              setZoomed([
                selected.start ?? 0,
                Math.max(selected.subtreeEnd, (selected.start ?? 0) + 1e-6),
              ])
            }
            onClose={() => select(null)}
          />
        )}
      </div>
    </div>
  );
}
