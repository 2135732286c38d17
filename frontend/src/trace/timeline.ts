// A run may wait days for a person. Time in which nothing works is drawn as a narrow gap.
import type { Step } from "./tree";

export type Interval = [from: number, to: number];

export interface Timeline {
  gaps: Interval[];
  /** The seconds in which something was working. */
  active: number;
  end: number;
  length: number;
  toPosition: (time: number) => number;
  toTime: (position: number) => number;
}

const SHORTEST_GAP = 0.25;

function workingTimes({ start, end, waits }: Step): Interval[] {
  if (start === null) return [];
  return waits
    ? [
        [start, start],
        [end, end],
      ]
    : [[start, end]];
}

export function buildTimeline(steps: Step[]): Timeline {
  const idle: Interval[] = [];
  let [end, working] = [0, 0];
  for (const [from, to] of steps.flatMap(workingTimes).sort(([a], [b]) => a - b)) {
    if (from > end) idle.push([end, from]);
    working += Math.max(0, to - Math.max(end, from));
    end = Math.max(end, to);
  }
  // In a journal, the agents around a wait may also do work that has no step of its own.
  const waits = steps.filter((step) => step.waits && !step.children.length);
  const isPause = (from: number) =>
    !waits.length || waits.some(({ start, end }) => (start ?? 0) <= from && from <= end);
  const gaps = idle.filter(
    ([from, to]) => to - from > Math.max(working / 2, SHORTEST_GAP) && isPause(from),
  );
  const active = gaps.reduce((rest, [from, to]) => rest - (to - from), end);
  const width = active * 0.04 || 1e-3;
  const toPosition = (at: number) =>
    gaps.reduce((x, [from, to]) => (at >= to ? x - (to - from - width) : x), at);
  const toTime = (x: number) =>
    gaps.reduce((at, [from, to]) => (at > from + width / 2 ? at + (to - from - width) : at), x);
  return { gaps, active, end, toPosition, toTime, length: toPosition(end) || 1e-6 };
}
