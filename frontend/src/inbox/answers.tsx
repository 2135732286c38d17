// The forms with which a person answers each kind of pending item.
import type { Schema } from "@cfworker/json-schema";
import type { ComponentChildren } from "preact";
import { useEffect, useId, useMemo, useRef, useState } from "preact/hooks";
import { type Json, tryParseJson } from "../api/json";
import type { Action, Item } from "../api/types";
import { TextField } from "../ui/fields";
import { Icon } from "../ui/Icon";
import { Problem } from "../ui/states";
import { Value } from "../ui/values";
import { checkDraft, type DraftObject } from "./draft";
import { SchemaForm } from "./SchemaForm";
import { doubtOf } from "./wording";

export interface AnswerProps {
  item: Item;
  isBusy: boolean;
  error?: string;
  answer: (action: Action, body?: object) => void;
}

export function Details({ item }: { item: Item }) {
  return Object.keys(item.arguments).length ? (
    <div class="inset">
      <Value value={item.arguments} />
    </div>
  ) : null;
}

export function ApprovalForm(props: AnswerProps) {
  const { item, answer } = props;
  const [draft, setDraft] = useState<DraftObject>(item.arguments);
  const form = useRef<HTMLDivElement>(null);
  const schemaText = JSON.stringify(item.schema);
  const schema = useMemo<Schema | null>(() => JSON.parse(schemaText), [schemaText]);
  const checked = useMemo(() => checkDraft(draft, schema ?? {}), [draft, schema]);
  const isEdited =
    JSON.stringify(checked.value) !== JSON.stringify(item.arguments) ||
    checked.violations.some(({ keyword }) => keyword === "syntax");
  // The server has accepted the arguments that were asked for.
  const violations = isEdited ? checked.violations : [];

  function approve() {
    if (!violations.length) return answer("approve", isEdited ? { arguments: checked.value } : {});
    form.current?.querySelector<HTMLElement>('[aria-invalid="true"]')?.focus();
  }

  return (
    <div ref={form} class="stack">
      {schema ? (
        <SchemaForm
          schema={schema}
          draft={draft}
          original={item.arguments}
          violations={violations}
          onChange={setDraft}
        />
      ) : (
        <Details item={item} />
      )}
      <YesOrNo
        {...props}
        yes={isEdited ? "Approve with changes" : "Approve"}
        no="Reject"
        onYes={approve}
      >
        {isEdited && (
          <button type="button" class="quiet" onClick={() => setDraft(item.arguments)}>
            Discard changes
          </button>
        )}
      </YesOrNo>
    </div>
  );
}

export function EscalationForm(props: AnswerProps) {
  return (
    <div class="stack">
      <Details item={props.item} />
      <YesOrNo {...props} yes="Yes" no="No" onYes={() => props.answer("approve")} />
    </div>
  );
}

export function ExternalForm(props: AnswerProps) {
  const output = useOutput("Result");
  const send = () =>
    output.value !== undefined && props.answer("resolve", { output: output.value });
  return (
    <div class="stack">
      <Details item={props.item} />
      {output.field}
      <YesOrNo {...props} yes="Send result" no="Decline" onYes={send} />
    </div>
  );
}

export function DoubtForm({ item, isBusy, error, answer }: AnswerProps) {
  const { explanation, wantsResult, choices } = doubtOf(item);
  const [action, setAction] = useState<Action>();
  const output = useOutput("Its result, if you know it", "For example, the receipt's number.");
  const group = useId();

  function confirm() {
    if (action && action !== "resolve") answer(action);
    else if (action && output.value !== undefined) answer(action, { output: output.value });
  }

  return (
    <div class="stack">
      <p>{explanation}</p>
      <Details item={item} />
      <div class="choices" role="radiogroup" aria-label="What happened">
        {choices.map((choice) => (
          <label key={choice.action}>
            <input
              type="radio"
              name={group}
              checked={action === choice.action}
              onChange={() => setAction(choice.action)}
            />
            <span>
              <strong>{choice.label}</strong>
              <span class="soft">{choice.effect}</span>
            </span>
            <span class="hint">{choice.action}</span>
          </label>
        ))}
      </div>
      {action === "resolve" && wantsResult && output.field}
      <Problem message={error} />
      <div class="actions">
        <button
          type="button"
          class="primary"
          disabled={!action}
          aria-busy={isBusy}
          onClick={confirm}
        >
          Confirm
        </button>
      </div>
    </div>
  );
}

/** A box for a call's output. Its value is undefined while it should be JSON and is not. */
function useOutput(label: string, hint?: string) {
  const [text, setText] = useState("");
  const [isJson, setIsJson] = useState(false);
  const value: Json | undefined = !text ? null : isJson ? tryParseJson(text) : text;
  const field = (
    <TextField
      label={label}
      hint={hint}
      value={text}
      onChange={setText}
      isCode={isJson}
      error={value === undefined ? "This is not valid JSON." : undefined}
      note={
        <label class="check hint">
          <input type="checkbox" checked={isJson} onChange={() => setIsJson(!isJson)} />
          It is JSON
        </label>
      }
    />
  );
  return { value, field };
}

interface YesOrNoProps extends AnswerProps {
  yes: string;
  no: string;
  onYes: () => void;
  children?: ComponentChildren;
}

/** Two buttons. A refusal first asks for a reason. */
function YesOrNo({ yes, no, onYes, isBusy, error, answer, children }: YesOrNoProps) {
  const [isRefusing, setIsRefusing] = useState(false);
  const [reason, setReason] = useState("");
  const box = useRef<HTMLDivElement>(null);
  useEffect(() => {
    if (isRefusing) box.current?.querySelector("textarea")?.focus();
  }, [isRefusing]);
  const refuse = () => answer("reject", { reason: reason.trim() || null });

  return (
    <div ref={box} class="stack">
      {isRefusing && (
        <TextField
          label="Reason (optional)"
          hint="The agent is told."
          value={reason}
          onChange={setReason}
        />
      )}
      <Problem message={error} />
      {isRefusing ? (
        <div class="actions">
          <button type="button" class="danger" aria-busy={isBusy} onClick={refuse}>
            Confirm: {no.toLowerCase()}
          </button>
          <button type="button" onClick={() => setIsRefusing(false)}>
            Back
          </button>
        </div>
      ) : (
        <div class="actions">
          <button type="button" class="primary" aria-busy={isBusy} onClick={onYes}>
            <Icon name="check" />
            {yes}
          </button>
          <button type="button" onClick={() => setIsRefusing(true)}>
            {no}
          </button>
          {children}
        </div>
      )}
    </div>
  );
}
