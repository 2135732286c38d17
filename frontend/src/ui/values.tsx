// Shows data. Everything here is put into the page as text.
import type { ComponentChildren } from "preact";
import { asText, isObject, type Json } from "../api/json";
import { formatMoment, formatRelative, humanize, shortId } from "../lib/format";
import { href } from "../lib/router";

const MAX_DEPTH = 4;
const MAX_ENTRIES = 100;

export function Time({ at }: { at: number }) {
  return <time title={formatMoment(at)}>{formatRelative(at)}</time>;
}

export function RunLink({ id }: { id: string }) {
  return (
    <a class="mono nowrap" href={href("runs", id)} title={id}>
      {shortId(id)}
    </a>
  );
}

export type Fact = [label: string, value: ComponentChildren];

/** Labelled values, side by side. A fact with no value is left out. */
export function Facts({ facts }: { facts: Fact[] }) {
  return (
    <dl class="facts">
      {facts.map(
        ([label, value]) =>
          value && (
            <div key={label}>
              <dt>{label}</dt>
              <dd>{value}</dd>
            </div>
          ),
      )}
    </dl>
  );
}

/** JSON data, laid out for somebody who does not read JSON. */
export function Value({ value, depth = 0 }: { value: Json; depth?: number }) {
  if (value === null) return <span class="soft">None</span>;
  if (typeof value === "boolean") return <span>{value ? "Yes" : "No"}</span>;
  if (!Array.isArray(value) && !isObject(value)) return <span class="text">{asText(value)}</span>;
  const entries = Object.entries(value);
  if (!entries.length) return <span class="soft">None</span>;
  if (depth >= MAX_DEPTH || entries.length > MAX_ENTRIES) return <pre>{asText(value, 2)}</pre>;
  if (Array.isArray(value)) {
    return (
      <ol class="value-list">
        {entries.map(([position, item]) => (
          <li key={position}>
            <Value value={item} depth={depth + 1} />
          </li>
        ))}
      </ol>
    );
  }
  return (
    <dl class="value">
      {entries.map(([name, item]) => (
        <div key={name}>
          <dt title={name}>{humanize(name)}</dt>
          <dd>
            <Value value={item} depth={depth + 1} />
          </dd>
        </div>
      ))}
    </dl>
  );
}
