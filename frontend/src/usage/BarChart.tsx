import { useState } from "preact/hooks";

export interface Bar {
  label: string;
  /** A longer label, for when the bar is pointed at. */
  title: string;
  /** One value for each series. They are stacked. */
  values: number[];
}

interface Props {
  name: string;
  series: string[];
  bars: Bar[];
  formatValue: (value: number) => string;
  formatTick: (value: number) => string;
  /** The least that the top of the axis can be. */
  minimum: number;
}

const LABELS = 5;

function sum(values: number[]): number {
  return values.reduce((total, value) => total + value, 0);
}

/** Round up to a number whose half is round too. */
function roundUp(value: number): number {
  const unit = 10 ** Math.floor(Math.log10(value));
  return ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10) * unit;
}

/** To the keyboard and to a screen reader, the chart is a slider that moves over its bars. */
export function BarChart({ name, series, bars, formatValue, formatTick, minimum }: Props) {
  const [chosen, choose] = useState<number | null>(null);
  const top = roundUp(Math.max(minimum, ...bars.map((bar) => sum(bar.values))));
  const position = Math.min(chosen ?? Infinity, bars.length - 1);
  const bar = bars[position];
  const figures = series.map((label, at) => `${label} ${formatValue(bar?.values[at] ?? 0)}`);
  const every = Math.ceil(bars.length / LABELS);

  function onKeyDown(event: KeyboardEvent) {
    const next = {
      ArrowLeft: position - 1,
      ArrowRight: position + 1,
      Home: 0,
      End: bars.length - 1,
    }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    choose(Math.max(0, Math.min(next, bars.length - 1)));
  }

  return (
    <div class="chart">
      <p class="chart-legend hint">
        {(chosen === null ? series : figures).map((text, at) => (
          <span key={series[at]} class={`series-${at}`}>
            {text}
          </span>
        ))}
        <strong>{chosen !== null && bar?.title}</strong>
      </p>
      <div class="chart-axis hint" aria-hidden="true">
        {[top, top / 2, 0].map((value) => (
          <span key={value}>{formatTick(value)}</span>
        ))}
      </div>
      <div
        class="chart-bars"
        role="slider"
        tabIndex={0}
        aria-label={name}
        aria-valuemin={0}
        aria-valuemax={bars.length - 1}
        aria-valuenow={position}
        aria-valuetext={`${bar?.title}: ${figures.join(", ")}`}
        onKeyDown={onKeyDown}
        onFocus={() => choose(position)}
        onBlur={() => choose(null)}
        onMouseLeave={() => choose(null)}
      >
        {bars.map(({ title, label, values }, at) => (
          <div key={title} class={at === chosen ? "chosen" : ""} onPointerEnter={() => choose(at)}>
            {values.map(
              (value, layer) =>
                value > 0 && (
                  <i
                    key={series[layer]}
                    class={`series-${layer}`}
                    style={{ height: `${(100 * value) / top}%` }}
                  />
                ),
            )}
            {at % every === 0 && <span class="hint">{label}</span>}
          </div>
        ))}
      </div>
    </div>
  );
}
