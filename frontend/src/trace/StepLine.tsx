import { formatCount, formatDuration, formatUsd } from "../lib/format";
import { Badge } from "../ui/Badge";
import type { Interval, Timeline } from "./timeline";
import { kindAndName, type Step } from "./tree";

export const ROW_HEIGHT = 28;
export const NOTE_HEIGHT = 18;
const INDENT = 14;
const MAX_INDENT = 16;

export interface Placed {
  step: Step;
  top: number;
  height: number;
}

interface Props extends Placed {
  colour?: string;
  isFolded: boolean;
  isSelected: boolean;
  timeline: Timeline;
  /** The part of the timeline that is shown, as positions. */
  view: Interval;
}

/** One row. The viewer around it handles clicks and keys. */
export function StepLine({
  step,
  top,
  height,
  colour,
  isFolded,
  isSelected,
  timeline,
  view,
}: Props) {
  const [kind, name] = kindAndName(step);
  const indent = Math.min(step.depth, MAX_INDENT) * INDENT;

  function bar(className: string, ...times: Interval) {
    const scale = 100 / (view[1] - view[0]);
    const [left = 0, right = 0] = times.map((at) => (timeline.toPosition(at) - view[0]) * scale);
    if (right < 0 || left > 100.001) return null;
    const [from, to] = [Math.max(left, 0), Math.min(right, 100)];
    return (
      <span
        class={className}
        style={{ left: `min(${from}%, 100% - 2px)`, width: `${to - from}%` }}
      />
    );
  }

  return (
    // biome-ignore lint/a11y/useFocusableInteractive: the tree has the focus, and names its active row.
    <div
      id={`step-${step.id}`}
      class={step.isAgent ? "step agent" : "step"}
      style={{ top: `${top}px`, height: `${height}px`, "--agent": colour ?? "#7b8494" }}
      role="treeitem"
      aria-level={step.depth + 1}
      aria-selected={isSelected}
      aria-expanded={step.children.length ? !isFolded : undefined}
    >
      <div class="line">
        <span class="label" style={{ paddingLeft: `${indent}px` }} title={step.name}>
          <span class="toggle">{step.children.length ? (isFolded ? "▸" : "▾") : ""}</span>
          <span class="kind">{kind}</span>
          <span class="name">{name}</span>
          {step.status !== "completed" && (
            <Badge status={step.status} label={step.status === "paused" ? "Waiting" : undefined} />
          )}
        </span>
        <span class="number">{step.duration ? formatDuration(step.duration) : ""}</span>
        <span class="number wide">{step.tokens ? formatCount(step.tokens) : ""}</span>
        <span class="number wide">{step.usd ? formatUsd(step.usd) : ""}</span>
        <span class="track wide">
          {timeline.gaps.map((gap) => bar("gap", ...gap))}
          {step.start !== null &&
            bar(`bar ${step.duration === null ? "unfinished" : step.status}`, step.start, step.end)}
        </span>
      </div>
      {step.notes.map(({ text, isError }) => (
        <div
          key={isError}
          class={isError ? "note error" : "note"}
          style={{ paddingLeft: `${indent + 34}px` }}
          title={text}
        >
          {text}
        </div>
      ))}
    </div>
  );
}
