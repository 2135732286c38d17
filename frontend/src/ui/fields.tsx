import type { ComponentChildren } from "preact";
import { useId } from "preact/hooks";

export interface ControlProps {
  id: string;
  "aria-invalid": boolean;
  "aria-describedby": string;
}

interface FieldProps {
  label: string;
  hint?: string;
  error?: string;
  /** Is shown beside the label. */
  note?: ComponentChildren;
  children: (control: ControlProps) => ComponentChildren;
}

/** A control with its label, its hint and its error. */
export function Field({ label, hint, error, note, children }: FieldProps) {
  const id = useId();
  return (
    <div class="field">
      <div class="field-label">
        <label for={id}>{label}</label>
        {note}
      </div>
      {children({ id, "aria-invalid": !!error, "aria-describedby": `${id}-about` })}
      <div id={`${id}-about`}>
        {error && (
          <p class="field-error" role="alert">
            {error}
          </p>
        )}
        {hint && <p class="hint">{hint}</p>}
      </div>
    </div>
  );
}

interface TextFieldProps extends Omit<FieldProps, "children"> {
  value: string;
  onChange: (text: string) => void;
  placeholder?: string;
  isCode?: boolean;
}

/** A box that grows with its text, so that no part of a value is out of sight. */
export function TextField({ value, onChange, placeholder, isCode, ...field }: TextFieldProps) {
  return (
    <Field {...field}>
      {(control) => (
        <textarea
          {...control}
          class={isCode ? "mono" : ""}
          rows={value.split("\n").length + Math.floor(value.length / 60)}
          spellcheck={false}
          placeholder={placeholder}
          value={value}
          onInput={(event) => onChange(event.currentTarget.value)}
        />
      )}
    </Field>
  );
}
