"use strict";
// Only the visible rows are in the DOM, so a large trace is as fast as a small one.
// Text from a span is always inserted as a text node, never as markup.
const ROW_HEIGHT = 26, NOTE_HEIGHT = 18, INDENT = 14, MAX_INDENT = 16, MAX_LEGEND_ENTRIES = 12;
const COLOURS = ["#3b6fd9", "#0f9488", "#d9770b", "#8b54d6", "#4d9a2a", "#cf4d9a", "#1c93c4", "#8a6d3b"];
const KINDS = new Map([
  ["invoke_workflow", "workflow"], ["invoke_agent", "agent"], ["execute_tool", "tool"],
  ["chat", "model"], ["embeddings", "embed"],
]);
const $ = (id) => document.getElementById(id);
const trace = JSON.parse($("trace").textContent);
const colours = new Map();
const spans = orderAsTree(trace.spans);
const timeline = buildTimeline(trace.spans);
let shown = [], selected = null, view = [0, timeline.length];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function formatDuration(seconds) {
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 2 : 1)} ms`;
  if (seconds < 120) return `${seconds.toFixed(2)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
function formatCount(count) { return count.toLocaleString("en"); }
function formatUsd(usd) { return `$${usd.toFixed(usd < 1 ? 6 : 2)}`; }
function badge(status) { return element("span", `status ${status}`, status); }

// Return the spans in depth-first order, and add to each its depth, agent, notes and end time.
function orderAsTree(all) {
  const byId = new Map(all.map((span) => [span.id, Object.assign(span, { children: [] })]));
  const roots = [], ordered = [];
  for (const span of all) ((span.parentSpan = byId.get(span.parent))?.children ?? roots).push(span);
  for (const stack = roots.reverse(); stack.length; ) {
    const span = stack.pop(), { attributes, parentSpan } = span;
    span.depth = parentSpan ? parentSpan.depth + 1 : 0;
    span.isAgent = "gen_ai.agent.name" in attributes;
    span.agent = attributes["gen_ai.agent.name"] ?? parentSpan?.agent;
    if (span.isAgent && !colours.has(span.agent)) {
      colours.set(span.agent, COLOURS[colours.size % COLOURS.length]);
    }
    span.notes = [];
    if (attributes["agentkit.reason"]) span.notes.push(["note", attributes["agentkit.reason"]]);
    if (span.error && !span.children.some((child) => child.error === span.error)) {
      span.notes.push(["note error", span.error]);
    }
    ordered.push(span);
    for (const child of span.children.toReversed()) stack.push(child);
  }
  for (const span of ordered.toReversed()) {
    span.subtreeEnd = span.children.reduce((end, child) => Math.max(end, child.subtreeEnd), span.start + span.duration);
    span.end = span.duration === null ? span.subtreeEnd : span.start + span.duration;
  }
  return ordered;
}

// A run may wait days for a person. Time in which no span is open is drawn as a narrow gap.
function buildTimeline(byStart) {
  const idle = [];
  let end = 0, active = 0;
  for (const span of byStart) {
    if (span.start > end) idle.push([end, span.start]);
    active += Math.max(0, span.end - Math.max(end, span.start));
    end = Math.max(end, span.end);
  }
  const width = active * 0.04, gaps = idle.filter(([from, to]) => to - from > active / 2);
  const toPosition = (at) => gaps.reduce((x, [from, to]) => (at >= to ? x - (to - from - width) : x), at);
  const toTime = (x) => gaps.reduce((at, [from, to]) => (at > from + width / 2 ? at + (to - from - width) : at), x);
  return { gaps, active, end, toPosition, toTime, length: toPosition(end) || 1e-6 };
}

function timelineBar(className, from, to) {
  const node = element("span", className), scale = 100 / (view[1] - view[0]);
  const [left, right] = [from, to].map((at) => (timeline.toPosition(at) - view[0]) * scale);
  node.hidden = right < 0 || left > 100.001;
  node.style.left = `min(${Math.max(left, 0)}%, 100% - 2px)`;
  node.style.width = `${Math.min(right, 100) - Math.max(left, 0)}%`;
  return node;
}

function drawRow(span) {
  const [first, ...rest] = span.name.split(" "), indent = Math.min(span.depth, MAX_INDENT) * INDENT;
  const label = element("span", "label", element("span", "toggle", span.children.length ? (span.folded ? "▸" : "▾") : ""));
  label.append(element("span", "kind", KINDS.get(first) ?? first.slice(0, 24)), element("span", "name", rest.join(" ")));
  if (span.status !== "completed") label.append(badge(span.status));
  label.style.paddingLeft = `${indent}px`;
  label.title = span.name;
  const figures = [span.duration === null ? "" : formatDuration(span.duration), span.tokens ? formatCount(span.tokens) : "", span.usd ? formatUsd(span.usd) : ""];
  const track = element("span", "track", ...timeline.gaps.map((gap) => timelineBar("gap", ...gap)), timelineBar(`bar ${span.status}`, span.start, span.end));
  const row = element("div", span.isAgent ? "row agent" : "row", element("div", "line", label, ...figures.map((text) => element("span", "number", text)), track));
  for (const [className, text] of span.notes) {
    row.appendChild(element("div", className, text)).style.paddingLeft = `${indent + 34}px`;
  }
  row.style.cssText = `top: ${span.top}px; height: ${span.height}px; --agent: ${colours.get(span.agent) ?? "#7b8494"}`;
  Object.assign(row, { role: "treeitem", ariaLevel: span.depth + 1, ariaSelected: span === selected });
  if (span.children.length) row.ariaExpanded = !span.folded;
  row.onclick = (event) => (event.target.className === "toggle" ? fold(span, !span.folded) : select(span));
  return row;
}

function draw() {
  const { scrollTop, clientHeight } = $("scroller");
  const near = (span) => span.top > scrollTop - 300 && span.top < scrollTop + clientHeight + 300;
  $("rows").replaceChildren(...shown.filter(near).map(drawRow));
}

// Decide which rows to show. A filter keeps the matching spans and their ancestors, and a
// collapsed span hides its descendants.
function layOutRows() {
  const query = $("search").value.toLowerCase(), errors = $("errors").checked;
  const filtering = query || errors;
  for (const span of filtering ? spans.toReversed() : []) {
    span.text ??= [span.name, span.status, span.error, ...Object.values(span.attributes)].join("\n").toLowerCase();
    span.wanted = (span.text.includes(query) && (!errors || span.error)) || span.children.some((child) => child.wanted);
  }
  let top = 0;
  shown = spans.filter((span) => {
    span.visible = (!filtering || span.wanted) && (!span.parentSpan || (span.parentSpan.visible && !span.parentSpan.folded));
    Object.assign(span, { top, height: ROW_HEIGHT + NOTE_HEIGHT * span.notes.length });
    if (span.visible) top += span.height;
    return span.visible;
  });
  $("rows").style.height = `${top}px`;
  $("count").textContent = shown.length < spans.length ? `${formatCount(shown.length)} of ${formatCount(spans.length)} spans` : "Span";
  draw();
}

function fold(span, folded) {
  span.folded = folded && span.children.length > 0;
  layOutRows();
}

function foldAll(folded) {
  for (const span of spans) span.folded = folded && span.depth > 0 && span.children.length > 0;
  $("fold").textContent = folded ? "Expand all" : "Collapse all";
  $("fold").onclick = () => foldAll(!folded);
  layOutRows();
}

function zoom(span) {
  view = span ? [span.start, Math.max(span.subtreeEnd, span.start + 1e-6)].map(timeline.toPosition) : [0, timeline.length];
  $("unzoom").hidden = !span;
  $("axis").replaceChildren(...[0, 0.25, 0.5, 0.75].map((part) => {
    const at = timeline.toTime(view[0] + part * (view[1] - view[0]));
    const tick = element("span", "", at ? formatDuration(at) : "0");
    tick.style.left = `${part * 100}%`;
    return tick;
  }));
  draw();
}

function definitionList(entries) {
  return element("dl", "", ...entries.flatMap(([key, value]) => [element("dt", "", key), element("dd", "", value)]));
}

function select(span) {
  selected = span;
  $("details").hidden = !span;
  draw();
  if (!span) return;
  const button = (text, onclick) => Object.assign(element("button", "", text), { onclick });
  const facts = [
    ["status", span.status], ["error", span.error], ["reason", span.attributes["agentkit.reason"]],
    ["agent", span.agent], ["began after", formatDuration(span.start)], ["took", span.duration !== null && formatDuration(span.duration)],
    ["span", span.id], ["caused by trace", span.links.join("\n")],
  ];
  $("details").replaceChildren(
    element("h2", "", span.name), button("Zoom to span", () => zoom(span)), button("Close", () => select(null)),
    definitionList(facts.filter(([, value]) => value)),
    element("h3", "", "Attributes"), definitionList(Object.entries(span.attributes).filter(([key]) => key !== "agentkit.reason").sort()),
    ...span.events.flatMap(([name, attributes]) => [element("h3", "", `Event: ${name}`), definitionList(Object.entries(attributes))]),
  );
}

function onKey(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key], scroller = $("scroller");
  const next = step && shown[shown.indexOf(selected) + step];
  if (next) {
    const lowest = next.top + next.height + ROW_HEIGHT - scroller.clientHeight;
    scroller.scrollTop = Math.min(next.top, Math.max(scroller.scrollTop, lowest));
    select(next);
  } else if (event.key === "Escape") select(null);
  else if (selected && ["ArrowLeft", "ArrowRight"].includes(event.key)) fold(selected, event.key === "ArrowLeft");
  else return;
  event.preventDefault();
}

function drawHeader() {
  const runId = (span) => span.attributes["agentkit.run.root"] && span.attributes["agentkit.run.id"];
  const first = spans.find(runId) ?? spans[0];
  const last = trace.spans.findLast((span) => runId(span) && runId(span) === runId(first)) ?? first;
  $("title").append(first.agent ?? first.name, badge(last.status));
  document.title = `${first.agent ?? first.name} · agentkit trace`;
  const began = new Date(trace.origin * 1000).toLocaleString();
  $("subtitle").textContent = [runId(first) && `run ${runId(first)}`, `trace ${trace.id}`, began].filter(Boolean).join(" · ");
  // An agent's total includes its calls, and also charges that have no span. A resumed run
  // reports its earlier usage again, so its attempts are not added together.
  const total = (key) => {
    for (const span of spans.toReversed()) {
      const isReplay = (child) => runId(child) && runId(child) === runId(span);
      const childTotal = span.children.reduce((sum, child) => sum + (isReplay(child) ? 0 : child.sum), 0);
      span.sum = Math.max(span[key], childTotal, ...span.children.filter(isReplay).map((child) => child.sum));
    }
    return spans.reduce((sum, span) => sum + (span.parentSpan ? 0 : span.sum), 0);
  };
  const totals = [
    ["Time", formatDuration(timeline.active)], timeline.gaps.length && ["Waited", formatDuration(timeline.end - timeline.active)],
    ["Spans", formatCount(spans.length)], ["Agents", formatCount(colours.size)],
    ["Tokens", formatCount(total("tokens"))], total("usd") && ["Cost", formatUsd(total("usd"))],
    ["Errors", formatCount(spans.filter((span) => span.notes.some(([kind]) => kind !== "note")).length)],
  ];
  for (const [name, value] of totals.filter(Boolean)) {
    $("totals").append(element("div", "", element("dt", "", name), element("dd", "", value)));
  }
  for (const [agent, colour] of [...colours].slice(0, MAX_LEGEND_ENTRIES)) {
    $("legend").appendChild(element("span", "", agent)).style.setProperty("--agent", colour);
  }
}

drawHeader();
$("search").oninput = $("errors").onchange = () => {
  $("scroller").scrollTop = 0;
  foldAll(false);
};
$("unzoom").onclick = () => zoom(null);
$("scroller").onscroll = window.onresize = draw;
$("scroller").onkeydown = onKey;
foldAll(false);
zoom(null);
