// The steps of a run or a trace, as agentkit/_values/_steps.py sends them.

export interface StepRow {
  id: string;
  parent: string | null;
  name: string;
  start: number | null;
  duration: number | null;
  status: string;
  error: string | null;
  tokens: number;
  usd: number;
  attributes: Record<string, string>;
  events: [name: string, attributes: Record<string, string>][];
  links: string[];
}

export interface StepTree {
  id: string;
  origin: number;
  source: "trace" | "journal";
  spans: StepRow[];
}

export interface Step extends StepRow {
  above?: Step;
  children: Step[];
  depth: number;
  isAgent: boolean;
  agent?: string;
  notes: { text: string; isError: boolean }[];
  /** When it ended. For an unfinished step, it is the latest time of anything inside it. */
  end: number;
  subtreeEnd: number;
  /** It is, or has inside it, a wait for a person, a timer or a signal. */
  waits: boolean;
}

export const REASON = "agentkit.reason";
const AGENT = "gen_ai.agent.name";
const COLOURS = [
  "#3b6fd9",
  "#0f9488",
  "#d9770b",
  "#8b54d6",
  "#4d9a2a",
  "#cf4d9a",
  "#1c93c4",
  "#8a6d3b",
];

const KINDS = new Map([
  ["invoke_workflow", "workflow"],
  ["invoke_agent", "agent"],
  ["execute_tool", "tool"],
  ["chat", "model"],
  ["embeddings", "embed"],
]);

/** Split a name such as `execute_tool pay` into "tool" and "pay". */
export function kindAndName({ name }: StepRow): [kind: string, name: string] {
  const [first = "", ...rest] = name.split(" ");
  return [KINDS.get(first) ?? first.slice(0, 24), rest.join(" ")];
}

/** Return the steps in depth-first order. */
export function orderAsTree({ spans, source }: StepTree): Step[] {
  const byId = new Map<string | null, Step>();
  for (const row of spans) {
    const end = (row.start ?? 0) + (row.duration ?? 0);
    const waits = source === "journal" && row.name.startsWith("wait ");
    const isAgent = AGENT in row.attributes;
    byId.set(row.id, {
      ...row,
      children: [],
      depth: 0,
      isAgent,
      notes: [],
      end,
      subtreeEnd: end,
      waits,
    });
  }
  const stack: Step[] = [];
  for (const step of byId.values()) {
    step.above = byId.get(step.parent);
    (step.above?.children ?? stack).push(step);
  }
  stack.reverse();
  const ordered: Step[] = [];
  for (let step = stack.pop(); step; step = stack.pop()) {
    const { above, attributes, children, error, notes } = step;
    step.depth = above ? above.depth + 1 : 0;
    step.agent = attributes[AGENT] ?? above?.agent;
    if (attributes[REASON]) notes.push({ text: attributes[REASON], isError: false });
    // An error is shown where it began, and not at each step that it passed through.
    if (error && !children.some((child) => child.error === error)) {
      notes.push({ text: error, isError: true });
    }
    ordered.push(step);
    for (const child of children.toReversed()) stack.push(child);
  }
  for (const step of ordered.toReversed()) {
    if (step.duration === null) step.end = step.subtreeEnd;
    if (step.above) {
      step.above.subtreeEnd = Math.max(step.above.subtreeEnd, step.subtreeEnd);
      step.above.waits ||= step.waits;
    }
  }
  return ordered;
}

export function coloursOfAgents(steps: Step[]): Map<string | undefined, string | undefined> {
  const agents = new Set(steps.filter((step) => step.isAgent).map((step) => step.agent));
  return new Map([...agents].map((agent, at) => [agent, COLOURS[at % COLOURS.length]]));
}

/** The id of the run whose attempt this step is, if it is one. */
export function runIdOf({ attributes }: StepRow): string | undefined {
  return attributes["agentkit.run.root"] && attributes["agentkit.run.id"];
}

/**
 * An agent's total includes its calls, and also charges that have no step. A resumed run reports
 * its earlier usage again, so its attempts are not added together.
 */
export function totalOf(steps: Step[], key: "tokens" | "usd"): number {
  const sums = new Map<Step, number>();
  const sumOf = (some: Step[]) => some.reduce((sum, step) => sum + (sums.get(step) ?? 0), 0);
  for (const step of steps.toReversed()) {
    const isReplay = (child: Step) => !!runIdOf(child) && runIdOf(child) === runIdOf(step);
    const replays = step.children.filter(isReplay).map((child) => sumOf([child]));
    const inside = sumOf(step.children.filter((child) => !isReplay(child)));
    sums.set(step, Math.max(step[key], inside, ...replays));
  }
  return sumOf(steps.filter((step) => !step.above));
}

/** Keep the steps that match, and those above them. */
export function matchingSteps(steps: Step[], text: string, errorsOnly: boolean): Set<Step> {
  const kept = new Set<Step>();
  for (const step of steps.toReversed()) {
    const words = [step.name, step.status, step.error, ...Object.values(step.attributes)];
    const matches = (!errorsOnly || step.error) && words.join("\n").toLowerCase().includes(text);
    if (matches) kept.add(step);
    if (kept.has(step) && step.above) kept.add(step.above);
  }
  return kept;
}
