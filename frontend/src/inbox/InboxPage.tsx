import { useEffect } from "preact/hooks";
import { asText } from "../api/json";
import type { Page, PendingItem } from "../api/types";
import { humanize, shorten } from "../lib/format";
import { useGet } from "../lib/live";
import { href, navigate } from "../lib/router";
import { Icon } from "../ui/Icon";
import { BackLink, PageHeader } from "../ui/layout";
import { Empty, Loaded } from "../ui/states";
import { Time } from "../ui/values";
import { KindBadge, QuestionById } from "./Question";
import { KINDS, ownerOf, titleOf } from "./wording";

const PAGE_SIZE = 50;
const HAS_ROOM_FOR_BOTH = "(min-width: 1001px)";

export function InboxPage({ id, query }: { id: string | null; query: URLSearchParams }) {
  const filters = { kind: query.get("kind"), after: query.get("after") };
  const live = useGet<Page<PendingItem>>("v1/pending", { ...filters, limit: PAGE_SIZE });
  const items = live.data?.items ?? [];
  const addressOf = (item?: PendingItem) => href("inbox", item?.id, filters);

  // The open item is always in the address, so that no update can swap it for another.
  const first = !id && items[0] ? addressOf(items[0]) : null;
  useEffect(() => {
    if (first && matchMedia(HAS_ROOM_FOR_BOTH).matches) navigate(first, { replace: true });
  }, [first]);

  const next = items.find((item) => item.id !== id);
  return (
    <div class={`page inbox ${id ? "has-item" : ""}`}>
      <PageHeader title="Inbox" subtitle="What is waiting for a person, oldest first.">
        <select
          aria-label="Kind"
          value={filters.kind ?? ""}
          onChange={(event) => navigate(href("inbox", null, { kind: event.currentTarget.value }))}
        >
          <option value="">All kinds</option>
          {Object.entries(KINDS).map(([kind, label]) => (
            <option key={kind} value={kind}>
              {label}
            </option>
          ))}
        </select>
      </PageHeader>
      <div class="inbox-panes">
        <section class="card inbox-list" aria-label="Waiting items">
          <Loaded live={live}>
            {(page) =>
              page.items.length ? (
                <ul>
                  {page.items.map((item) => (
                    <Row
                      key={item.id}
                      item={item}
                      address={addressOf(item)}
                      isOpen={item.id === id}
                    />
                  ))}
                </ul>
              ) : (
                <Empty icon="check" title="Nothing is waiting">
                  <p>
                    {filters.kind ? "There is no item of this kind." : "New items appear here."}
                  </p>
                </Empty>
              )
            }
          </Loaded>
          {(filters.after || live.data?.next) && (
            <footer class="pager">
              {filters.after && <a href={href("inbox", null, { kind: filters.kind })}>Oldest</a>}
              {live.data?.next && (
                <a href={href("inbox", null, { ...filters, after: live.data.next })}>Newer items</a>
              )}
            </footer>
          )}
        </section>
        {id && (
          <div class="inbox-item">
            <BackLink label="Inbox" address={addressOf()} />
            <QuestionById
              key={id}
              id={id}
              afterwards={
                <div class="actions">
                  <a class="button" href={addressOf(next)}>
                    {next ? "Next item" : "Back to the inbox"}
                    <Icon name="forward" />
                  </a>
                </div>
              }
            />
          </div>
        )}
      </div>
    </div>
  );
}

function Row({ item, address, isOpen }: { item: PendingItem; address: string; isOpen: boolean }) {
  const details = Object.entries(item.arguments).map(
    ([name, value]) => `${humanize(name)}: ${shorten(asText(value), 60)}`,
  );
  const owner = ownerOf(item);
  return (
    <li>
      <a href={address} aria-current={isOpen}>
        <span class="spread">
          <KindBadge item={item} />
          <span class="hint">
            <Time at={item.created_at} />
          </span>
        </span>
        <strong class="clip">{shorten(titleOf(item), 200)}</strong>
        <span class="clip">{details.slice(0, 5).join(" · ")}</span>
        <span class="clip hint">{owner ? `${item.agent}, for ${owner}` : item.agent}</span>
      </a>
    </li>
  );
}
