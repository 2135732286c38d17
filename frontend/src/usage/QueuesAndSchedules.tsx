import type { Schedule, Workload } from "../api/types";
import { formatCount, plural, shorten } from "../lib/format";
import { useGet } from "../lib/live";
import { href } from "../lib/router";
import { Card, Table } from "../ui/layout";
import { Loaded } from "../ui/states";
import { RunLink, Time } from "../ui/values";

const UNITS = { day: 86_400, hour: 3600, minute: 60 };

function timingOf({ cron, timezone, every }: Schedule) {
  if (every === null) {
    return (
      <>
        <span class="mono">{cron}</span> <span class="soft">{timezone ?? "UTC"}</span>
      </>
    );
  }
  const [unit, size] = Object.entries(UNITS).find(([, size]) => every % size === 0) ?? [
    "second",
    1,
  ];
  return every === size ? `Every ${unit}` : `Every ${plural(every / size, unit)}`;
}

export function QueuesAndSchedules() {
  const live = useGet<Workload>("console/api/workload", {}, 5000);
  return (
    <Loaded live={live}>
      {({ queues, schedules, is_cut_short }) => (
        <>
          <Card
            title="Queues"
            aside={
              queues.length > 0 && (
                <a href={href("runs", null, { status: "queued" })}>See the queued runs</a>
              )
            }
          >
            {queues.length ? (
              <Table
                columns={["Queue", "Oldest waiting run", "Running", "Waiting"]}
                numbers={["Running", "Waiting"]}
              >
                {queues.map((queue) => (
                  <tr key={queue.name}>
                    <td>
                      <strong>{queue.name}</strong>
                    </td>
                    <td>{queue.oldest_at && <Time at={queue.oldest_at} />}</td>
                    <td class="number">{formatCount(queue.running)}</td>
                    <td class="number">{formatCount(queue.waiting)}</td>
                  </tr>
                ))}
              </Table>
            ) : (
              <p class="padded soft">No run is in a queue.</p>
            )}
            {is_cut_short && (
              <footer class="hint">
                There are more runs than this. Only the newest 1,000 of each status are counted.
              </footer>
            )}
          </Card>
          <Card title="Schedules">
            {schedules.length ? (
              <Table columns={["Schedule", "Agent", "Task", "When", "Next run", "Last run"]}>
                {schedules.map((schedule) => (
                  <tr key={schedule.name}>
                    <td class="nowrap">
                      <strong>{schedule.name}</strong>
                    </td>
                    <td class="nowrap">{schedule.agent}</td>
                    <td class="prose">{shorten(schedule.prompt, 200)}</td>
                    <td class="nowrap">{timingOf(schedule)}</td>
                    <td class="nowrap">
                      <Time at={schedule.next_at} />
                    </td>
                    <td>
                      {schedule.last_run_id ? (
                        <RunLink id={schedule.last_run_id} />
                      ) : (
                        <span class="soft nowrap">None yet</span>
                      )}
                    </td>
                  </tr>
                ))}
              </Table>
            ) : (
              <p class="padded soft">There are no schedules.</p>
            )}
          </Card>
        </>
      )}
    </Loaded>
  );
}
