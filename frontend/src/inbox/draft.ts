// The arguments of a call while a person edits them, and the check against the tool's schema.
import { type OutputUnit, type Schema, Validator } from "@cfworker/json-schema";
import { isBigInteger, isObject, type Json, type JsonObject, tryParseJson } from "../api/json";

/** Text that was typed where a number or JSON belongs. It may be neither yet. */
export class Typed {
  constructor(
    readonly text: string,
    readonly expected: "number" | "json",
  ) {}
}

/** Undefined stands for an argument that is left out. */
export type Draft = Json | Typed | undefined | Draft[] | DraftObject;
export interface DraftObject {
  [name: string]: Draft;
}

export interface Violation {
  path: string[];
  keyword: string;
  message: string;
}

/** A schema with its references followed, and with "or null" taken out of it. */
export interface Shape extends Schema {
  isNullable: boolean;
}

const MAX_REFERENCES = 20;
// These only say that something inside a value is wrong, which is reported by itself too.
const SUMMARIES = new Set(
  "$ref allOf anyOf if items prefixItems properties patternProperties additionalProperties".split(
    " ",
  ),
);

export function shapeOf(schema: Schema | boolean | undefined, root: Schema): Shape {
  let shape: Shape = { ...(typeof schema === "object" ? schema : {}), isNullable: false };
  for (let step = 0; step < MAX_REFERENCES; step++) {
    const { $ref, anyOf, allOf, ...own } = shape;
    const options = anyOf?.filter((option) => option.type !== "null");
    if ($ref?.startsWith("#/")) {
      const parts = $ref.split("/").slice(1);
      shape = { ...parts.reduce<Schema | undefined>((part, name) => part?.[name], root), ...own };
    } else if (options?.length === 1) {
      shape = { ...options[0], ...own, isNullable: anyOf?.length !== 1 };
    } else if (allOf?.length === 1) {
      shape = { ...allOf[0], ...own };
    } else break;
  }
  const types = Array.isArray(shape.type) ? shape.type.filter((type) => type !== "null") : [];
  if (types.length !== 1) return shape;
  return { ...shape, type: types[0], isNullable: shape.type?.length !== 1 };
}

function readDraft(draft: Draft, path: string[], violations: Violation[]): Json | undefined {
  if (draft instanceof Typed) {
    const value = tryParseJson(draft.text);
    const isNumber = Number.isFinite(value) || isBigInteger(value);
    if (draft.expected === "number" ? isNumber : value !== undefined) return value;
    const message =
      draft.expected === "number" ? "Enter a number, such as 1250." : "This is not valid JSON.";
    violations.push({ path, keyword: "syntax", message });
    return null;
  }
  if (Array.isArray(draft)) {
    return draft.map((item, at) => readDraft(item, [...path, String(at)], violations) ?? null);
  }
  if (!isObject(draft)) return draft as Json | undefined;
  const entries = Object.entries(draft as DraftObject).flatMap(([name, item]) => {
    const value = readDraft(item, [...path, name], violations);
    return value === undefined ? [] : [[name, value]];
  });
  return Object.fromEntries(entries);
}

function isWorthShowing(error: OutputUnit, all: OutputUnit[]): boolean {
  const { keyword, instanceLocation: place } = error;
  if (SUMMARIES.has(keyword) || /Expected "null"/.test(error.error)) return false;
  // A tool accepts more than the other formats do, such as a time with no zone.
  if (keyword === "format") return /"(date|uuid)"/.test(error.error);
  // The validator also reports a known field as unknown, if its value is wrong.
  const isInside = (other: OutputUnit) => `${other.instanceLocation}/`.startsWith(`${place}/`);
  return keyword !== "false" || !all.some((other) => other.keyword !== "false" && isInside(other));
}

function toViolation({ keyword, instanceLocation, error }: OutputUnit): Violation {
  const path = instanceLocation
    .split("/")
    .slice(1)
    .map((part) => decodeURI(part).replaceAll("~1", "/").replaceAll("~0", "~"));
  const missing = keyword === "required" ? /"(.*)"/s.exec(error)?.[1] : undefined;
  if (missing !== undefined) return { path: [...path, missing], keyword, message: "Fill this in." };
  return { path, keyword, message: keyword === "false" ? "The tool has no such field." : error };
}

function schemaViolations(value: JsonObject, schema: Schema): Violation[] {
  try {
    const validator = new Validator(structuredClone(schema), "2020-12", false);
    const { errors } = validator.validate(JSON.parse(JSON.stringify(value)));
    return errors.filter((error) => isWorthShowing(error, errors)).map(toViolation);
  } catch {
    return []; // The schema has a pattern that only Python reads. The server checks it too.
  }
}

/** Return the arguments that a draft stands for, and what is wrong with them. */
export function checkDraft(draft: DraftObject, schema: Schema) {
  const violations: Violation[] = [];
  const value = readDraft(draft, [], violations) as JsonObject;
  return { value, violations: [...violations, ...schemaViolations(value, schema)] };
}

/** Say in plain words how to put a field right. */
export function adviceFor({ keyword, message }: Violation, shape: Shape): string {
  const limit = shape[keyword];
  const advice: Record<string, string | undefined> = {
    type: { integer: "Enter a whole number.", number: "Enter a number.", string: "Fill this in." }[
      String(limit)
    ],
    minimum: `Enter ${limit} or more.`,
    maximum: `Enter ${limit} or less.`,
    exclusiveMinimum: `Enter more than ${limit}.`,
    exclusiveMaximum: `Enter less than ${limit}.`,
    multipleOf: `Enter a multiple of ${limit}.`,
    minLength: limit === 1 ? "Fill this in." : `Enter at least ${limit} characters.`,
    maxLength: `Enter at most ${limit} characters.`,
    minItems: `The list needs at least ${limit}.`,
    maxItems: `The list may have at most ${limit}.`,
    pattern: `This does not have the form that the tool needs: ${limit}`,
    format: limit === "date" ? "Enter a date such as 2030-01-31." : `Enter a valid ${limit}.`,
    enum: "Choose one of the options.",
  };
  return (limit !== undefined && advice[keyword]) || message;
}
