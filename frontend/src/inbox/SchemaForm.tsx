// A form that is built from a tool's JSON Schema. It shows every argument, known or not.
import type { Schema } from "@cfworker/json-schema";
import { asText, isBigInteger, isObject } from "../api/json";
import { humanize, shorten } from "../lib/format";
import { Field, TextField } from "../ui/fields";
import { Icon } from "../ui/Icon";
import {
  adviceFor,
  type Draft,
  type DraftObject,
  type Shape,
  shapeOf,
  Typed,
  type Violation,
} from "./draft";

const MAX_LIST_ITEMS = 50;

interface Props {
  label: string;
  shape: Shape;
  root: Schema;
  path: string[];
  draft: Draft;
  original: Draft;
  violations: Violation[];
  onChange: (draft: Draft) => void;
}

interface FormProps extends Pick<Props, "violations" | "original"> {
  schema: Schema;
  draft: DraftObject;
  onChange: (draft: DraftObject) => void;
}

export function SchemaForm({ schema, onChange, ...props }: FormProps) {
  const own = props.violations.find(({ path }) => path.length === 0);
  return (
    <div class="schema-form">
      <Properties
        {...props}
        label=""
        path={[]}
        root={schema}
        shape={shapeOf(schema, schema)}
        onChange={(draft) => onChange(draft as DraftObject)}
      />
      {own && <p class="field-error">{own.message}</p>}
    </div>
  );
}

function childOf(draft: Draft, name: string): Draft {
  const holdsIt = (isObject(draft) || Array.isArray(draft)) && Object.hasOwn(draft, name);
  return holdsIt ? (draft as DraftObject)[name] : undefined;
}

function Properties({ shape, draft, original, path, onChange, ...shared }: Props) {
  const values = draft as DraftObject;
  const names = new Set([...Object.keys(shape.properties ?? {}), ...Object.keys(values)]);
  return [...names].map((name) => (
    <Argument
      {...shared}
      key={name}
      label={humanize(name)}
      shape={shapeOf(shape.properties?.[name] ?? shape.additionalProperties, shared.root)}
      path={[...path, name]}
      draft={childOf(draft, name)}
      original={childOf(original, name)}
      onChange={(value) => onChange({ ...values, [name]: value })}
    />
  ));
}

/** Choose the control that fits both the schema and the present value. JSON fits anything. */
function Argument(props: Props) {
  const { shape, draft } = props;
  if (draft instanceof Typed) {
    return draft.expected === "number" ? <NumberInput {...props} /> : <JsonInput {...props} />;
  }
  const options = shape.enum ?? (shape.type === "boolean" ? [true, false] : undefined);
  const isUnset = draft == null;
  const isNumber = typeof draft === "number" || isBigInteger(draft);
  if (options && (isUnset || options.includes(draft)))
    return <Options {...props} options={options} />;
  if (shape.type === "string" && (isUnset || typeof draft === "string"))
    return <TextInput {...props} />;
  if ((shape.type === "integer" || shape.type === "number") && (isUnset || isNumber)) {
    return <NumberInput {...props} />;
  }
  if (shape.properties && (isUnset || isObject(draft))) return <Group {...props} />;
  const isShortList = Array.isArray(draft) && draft.length <= MAX_LIST_ITEMS;
  if (shape.items && !shape.prefixItems && (isUnset || isShortList)) return <List {...props} />;
  return <JsonInput {...props} />;
}

/** The error of a field. With `inside`, it may be about a part of the field's value. */
function errorOf({ violations, path, shape }: Props, { inside = true } = {}): string | undefined {
  const found = violations.find(
    (each) =>
      (inside || each.path.length === path.length) &&
      path.every((name, at) => each.path[at] === name),
  );
  if (!found) return undefined;
  const rest = found.path.slice(path.length);
  return rest.length ? `${rest.join(" › ")}: ${found.message}` : adviceFor(found, shape);
}

function textOf(draft: Draft): string {
  return draft instanceof Typed ? draft.text : draft == null ? "" : asText(draft);
}

function fieldOf(props: Props) {
  const [before, after] = [textOf(props.original), textOf(props.draft)];
  return {
    label: props.label,
    hint: props.shape.description,
    error: errorOf(props),
    note: before !== after && (
      <span class="changed">{before ? `Was ${shorten(before, 40)}` : "Was not set"}</span>
    ),
  };
}

function wordFor(option: Draft): string {
  return option === true ? "Yes" : option === false ? "No" : asText(option);
}

function unsetLabel({ shape, draft }: Props): string {
  const hasDefault = draft === undefined && shape.default != null;
  return hasDefault ? `By default: ${wordFor(shape.default)}` : "Not set";
}

/** What an emptied field stands for. */
function emptied({ shape, original }: Props): Draft {
  return shape.isNullable && original !== undefined ? null : undefined;
}

function TextInput(props: Props) {
  const isOptional = props.shape.isNullable || props.original === undefined;
  const empty = isOptional && props.original !== "" ? emptied(props) : "";
  return (
    <TextField
      {...fieldOf(props)}
      value={textOf(props.draft)}
      placeholder={props.draft === "" ? "" : unsetLabel(props)}
      onChange={(text) => props.onChange(text || empty)}
    />
  );
}

function NumberInput(props: Props) {
  return (
    <Field {...fieldOf(props)}>
      {(control) => (
        <input
          {...control}
          autocomplete="off"
          value={textOf(props.draft)}
          placeholder={unsetLabel(props)}
          onInput={({ currentTarget: { value } }) =>
            props.onChange(value.trim() ? new Typed(value, "number") : emptied(props))
          }
        />
      )}
    </Field>
  );
}

function JsonInput(props: Props) {
  const { draft, original } = props;
  const json = (value: Draft) => (value === undefined ? "" : JSON.stringify(value, null, 2));
  const text = draft instanceof Typed ? draft.text : json(draft);
  return (
    <TextField
      {...fieldOf(props)}
      isCode
      note={
        text === json(original) ? (
          <span class="hint">JSON</span>
        ) : (
          <span class="changed">Changed</span>
        )
      }
      value={text}
      placeholder={unsetLabel(props)}
      onChange={(typed) => props.onChange(typed.trim() ? new Typed(typed, "json") : undefined)}
    />
  );
}

function Options({ options, ...props }: Props & { options: Draft[] }) {
  const canBeUnset = props.shape.isNullable || props.original == null;
  return (
    <Field {...fieldOf(props)}>
      {(control) => (
        <select
          {...control}
          value={options.indexOf(props.draft)}
          onChange={({ currentTarget: { value } }) =>
            props.onChange(value === "-1" ? emptied(props) : options[Number(value)])
          }
        >
          {canBeUnset && <option value={-1}>{unsetLabel(props)}</option>}
          {options.map((option, at) => (
            <option key={asText(option)} value={at}>
              {wordFor(option)}
            </option>
          ))}
        </select>
      )}
    </Field>
  );
}

function GroupError(props: Props) {
  const error = errorOf(props, { inside: false });
  return error ? (
    <p class="field-error" role="alert">
      {error}
    </p>
  ) : null;
}

function Group(props: Props) {
  const isSet = props.draft != null;
  const isOptional = props.shape.isNullable || props.original === undefined;
  return (
    <fieldset>
      <legend>{props.label}</legend>
      {isSet && <Properties {...props} />}
      {(!isSet || (isOptional && !/^\d+$/.test(props.path.at(-1) ?? ""))) && (
        <button
          type="button"
          class="small"
          onClick={() => props.onChange(isSet ? emptied(props) : {})}
        >
          {isSet ? "Clear" : "Fill in"}
        </button>
      )}
      <GroupError {...props} />
    </fieldset>
  );
}

function List(props: Props) {
  const items = (props.draft ?? []) as Draft[];
  const shape = shapeOf(props.shape.items as Schema, props.root);
  return (
    <fieldset>
      <legend>{props.label}</legend>
      {props.shape.description && <p class="hint">{props.shape.description}</p>}
      {[...items.entries()].map(([at, item]) => (
        <div key={at} class="list-item">
          <Argument
            {...props}
            label={`${props.label} ${at + 1}`}
            shape={shape}
            path={[...props.path, String(at)]}
            draft={item}
            original={childOf(props.original, String(at))}
            onChange={(value) => props.onChange(items.with(at, value))}
          />
          <button
            type="button"
            class="quiet"
            aria-label={`Remove ${props.label} ${at + 1}`}
            onClick={() => props.onChange(items.toSpliced(at, 1))}
          >
            <Icon name="close" />
          </button>
        </div>
      ))}
      <button
        type="button"
        class="small"
        aria-label={`Add to ${props.label}`}
        disabled={items.length >= MAX_LIST_ITEMS}
        onClick={() => props.onChange([...items, shape.properties ? {} : undefined])}
      >
        <Icon name="plus" />
        Add
      </button>
      <GroupError {...props} />
    </fieldset>
  );
}
