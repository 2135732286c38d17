// JSON as Python means it. An integer too large for a JavaScript number keeps all of its digits,
// because a person must approve the account number that the tool will get.

export type Json = null | boolean | number | string | BigInteger | Json[] | JsonObject;
export interface JsonObject {
  [key: string]: Json;
}
export interface BigInteger {
  readonly rawJSON: string;
}

const raw = JSON as {
  rawJSON?: (text: string) => BigInteger;
  isRawJSON?: (value: unknown) => boolean;
};

export function isBigInteger(value: unknown): value is BigInteger {
  return raw.isRawJSON?.(value) ?? false;
}

export function isObject(value: unknown): value is JsonObject {
  return typeof value === "object" && !!value && !Array.isArray(value) && !isBigInteger(value);
}

function keepDigits(_: string, value: unknown, context?: { source?: string }): unknown {
  const source = context?.source ?? "";
  const isRounded = typeof value === "number" && !Number.isSafeInteger(value);
  return isRounded && raw.rawJSON && /^-?\d+$/.test(source) ? raw.rawJSON(source) : value;
}

export function parseJson(text: string): Json {
  return /[:,[]\s*-?\d{16}|^\s*-?\d{16}/.test(text)
    ? JSON.parse(text, keepDigits)
    : JSON.parse(text);
}

/** Return the value that a person typed as JSON, or undefined if it is not JSON. */
export function tryParseJson(text: string): Json | undefined {
  try {
    return parseJson(text);
  } catch {
    return undefined;
  }
}

/** Return a string as it is, and any other value as JSON. */
export function asText(value: unknown, indent?: number): string {
  return typeof value === "string" ? value : JSON.stringify(value, null, indent);
}
