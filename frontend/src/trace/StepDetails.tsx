import { formatCount, formatDuration, formatUsd, humanize } from "../lib/format";
import { kindAndName, REASON, type Step } from "./tree";

type Entry = [name: string, value: string | false | null | undefined];

interface Props {
  step: Step;
  addressOfRun?: (id: string) => string;
  onZoom: () => void;
  onClose: () => void;
}

function Entries({ entries }: { entries: Entry[] }) {
  return (
    <dl>
      {entries.map(
        ([name, value]) =>
          value && (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{value}</dd>
            </div>
          ),
      )}
    </dl>
  );
}

export function StepDetails({ step, addressOfRun, onZoom, onClose }: Props) {
  const { [REASON]: reason, ...attributes } = step.attributes;
  const [kind, name] = kindAndName(step);
  const child = attributes["child run"];
  return (
    <aside class="step-details" aria-label="The selected step">
      <h3>
        {humanize(kind)} {name}
      </h3>
      <div class="actions">
        {step.start !== null && (
          <button type="button" class="small wide" onClick={onZoom}>
            Zoom to step
          </button>
        )}
        {child && addressOfRun && (
          <a class="button small" href={addressOfRun(child)}>
            Open the child run
          </a>
        )}
        <button type="button" class="small" onClick={onClose}>
          Close
        </button>
      </div>
      <Entries
        entries={[
          ["status", step.status],
          ["error", step.error],
          ["reason", reason],
          ["agent", step.agent],
          ["began after", step.start !== null && formatDuration(step.start)],
          ["took", step.duration !== null && formatDuration(step.duration)],
          ["tokens", step.tokens > 0 && formatCount(step.tokens)],
          ["cost", step.usd > 0 && formatUsd(step.usd)],
          ["caused by trace", step.links.join("\n")],
        ]}
      />
      <Entries entries={[...Object.entries(attributes).sort(), ["id", step.id]]} />
      {[...step.events.entries()].map(([position, [name, values]]) => (
        <section key={position}>
          <h3>Event: {name}</h3>
          <Entries entries={Object.entries(values)} />
        </section>
      ))}
    </aside>
  );
}
