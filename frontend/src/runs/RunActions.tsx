// Cancelling, retrying and signalling one run or several, after a confirmation.
import { useMemo, useState } from "preact/hooks";
import { messageOf, newId, post, runPath } from "../api/client";
import { tryParseJson } from "../api/json";
import type { AcceptedRun, RunSummary } from "../api/types";
import { plural, shorten, shortId } from "../lib/format";
import { refreshAll, useSubmit } from "../lib/live";
import { Field, TextField } from "../ui/fields";
import { Dialog } from "../ui/layout";
import { toast } from "../ui/toasts";
import { hasEnded } from "./status";

interface Operation {
  verb: string;
  done: string;
  effect: string;
  appliesTo: (run: RunSummary) => boolean;
}

const OPERATIONS = {
  retry: {
    verb: "Retry",
    done: "Retried",
    effect: "A retry goes on from where the run failed. Calls that succeeded are not made again.",
    appliesTo: (run) => run.status === "failed" && !run.parent_id && !run.retried_as,
  },
  signal: {
    verb: "Signal",
    done: "Signalled",
    effect: "A run that waits for this signal goes on. Any other keeps it for later.",
    appliesTo: (run) => !hasEnded(run) && run.status !== "undoing" && !run.parent_id,
  },
  cancel: {
    verb: "Cancel",
    done: "Cancelled",
    effect:
      "A cancelled run ends for good, and cannot be retried. What it has done stays done, " +
      "unless its agent undoes its calls.",
    appliesTo: (run) => !hasEnded(run) && run.status !== "undoing",
  },
} satisfies Record<string, Operation>;

type Name = keyof typeof OPERATIONS;

interface Props {
  runs: RunSummary[];
  /** Is called once all of them have been dealt with. It gets the ids of any new runs. */
  onDone?: (newRunIds: string[]) => void;
}

export function RunActions({ runs, onDone }: Props) {
  // The runs are fixed when the dialog opens, so the confirmation covers exactly what it lists.
  const [chosen, setChosen] = useState<{ name: Name; runs: RunSummary[]; skipped: number }>();
  return (
    <>
      {(Object.keys(OPERATIONS) as Name[]).map((name) => {
        const fitting = runs.filter(OPERATIONS[name].appliesTo);
        const choose = () =>
          setChosen({ name, runs: fitting, skipped: runs.length - fitting.length });
        return (
          fitting.length > 0 && (
            <button key={name} type="button" onClick={choose}>
              {OPERATIONS[name].verb} {runs.length > 1 ? plural(fitting.length, "run") : "run"}
            </button>
          )
        );
      })}
      {chosen && <Confirmation {...chosen} onDone={onDone} onClose={() => setChosen(undefined)} />}
    </>
  );
}

interface ConfirmationProps extends Props {
  name: Name;
  skipped: number;
  onClose: () => void;
}

function Confirmation({ name, runs, skipped, onDone, onClose }: ConfirmationProps) {
  const { verb, done, effect } = OPERATIONS[name];
  const [left, setLeft] = useState<{ run: RunSummary; error?: string }[]>(
    runs.map((run) => ({ run })),
  );
  const { isBusy, submit } = useSubmit();
  const signal = useSignalForm(runs);

  async function apply(run: RunSummary): Promise<string[]> {
    const path = runPath(run.run_id);
    if (name === "retry") return [(await post<AcceptedRun>(`${path}/retry`)).run_id];
    if (name === "signal") {
      await post(`${path}/signals/${encodeURIComponent(signal.name)}`, signal.payload, {
        key: signal.key,
      });
    } else if (!(await post<{ cancelled: boolean }>(`${path}/cancel`)).cancelled) {
      throw new Error("It had already ended.");
    }
    return [];
  }

  async function applyToAll() {
    const [failures, newRunIds]: [typeof left, string[]] = [[], []];
    for (const { run } of left) {
      try {
        newRunIds.push(...(await apply(run)));
      } catch (error) {
        failures.push({ run, error: messageOf(error) });
      }
    }
    refreshAll();
    if (failures.length) return setLeft(failures);
    toast(`${done} ${runs.length > 1 ? plural(runs.length, "run") : "the run"}.`);
    onClose();
    onDone?.(newRunIds);
  }

  function onSubmit(event: Event) {
    event.preventDefault();
    if (name !== "signal" || signal.check()) submit(applyToAll);
  }

  return (
    <Dialog
      title={`${verb} ${runs.length > 1 ? plural(runs.length, "run") : "this run"}?`}
      onClose={onClose}
    >
      <form class="stack" onSubmit={onSubmit}>
        <p>
          {effect}
          {skipped > 0 && ` This does not apply to ${plural(skipped, "other selected run")}.`}
        </p>
        {name === "signal" && signal.fields}
        {left.length < runs.length && (
          <p>
            {done} {plural(runs.length - left.length, "run")}. These are left:
          </p>
        )}
        <ul class="inset chosen-runs">
          {left.map(({ run, error }) => (
            <li key={run.run_id}>
              <span class="clip">
                <span class="mono soft">{shortId(run.run_id)}</span> {shorten(run.prompt, 100)}
              </span>
              {error && (
                <p class="field-error" role="alert">
                  {error}
                </p>
              )}
            </li>
          ))}
        </ul>
        <div class="actions end">
          <button type="button" onClick={onClose}>
            Go back
          </button>
          <button type="submit" class={name === "cancel" ? "danger" : "primary"} aria-busy={isBusy}>
            Yes, {verb.toLowerCase()}
          </button>
        </div>
      </form>
    </Dialog>
  );
}

function useSignalForm(runs: RunSummary[]) {
  const awaited = runs.flatMap((run) => run.waiting_for).find(({ kind }) => kind === "signal");
  const [name, setName] = useState(awaited?.name ?? "");
  const [text, setText] = useState("");
  const [wasChecked, setWasChecked] = useState(false);
  // The same signal keeps its key, so sending it again after a lost reply delivers it once.
  const key = useMemo(newId, [name, text]);
  const payload = text.trim() ? tryParseJson(text) : null;
  const fields = (
    <>
      <Field label="Name" error={wasChecked && !name ? "Enter the signal's name." : undefined}>
        {(control) => (
          <input
            {...control}
            value={name}
            onInput={(event) => setName(event.currentTarget.value)}
          />
        )}
      </Field>
      <TextField
        label="Payload (optional)"
        hint={'JSON, such as {"by": "van"}, or "text in quotes".'}
        error={wasChecked && payload === undefined ? "This is not valid JSON." : undefined}
        isCode
        value={text}
        onChange={setText}
      />
    </>
  );
  function check(): boolean {
    setWasChecked(true);
    return !!name && payload !== undefined;
  }
  return { name, payload, key, fields, check };
}
