import { useEffect, useErrorBoundary, useRef, useState } from "preact/hooks";
import { AgentPage } from "../agents/AgentPage";
import { AgentsPage } from "../agents/AgentsPage";
import { getToken, signOut } from "../api/token";
import type { Page, PendingItem, Session } from "../api/types";
import { ChatPage } from "../chat/ChatPage";
import { InboxPage } from "../inbox/InboxPage";
import { humanize } from "../lib/format";
import { useGet } from "../lib/live";
import { href, type Route, useRoute } from "../lib/router";
import { RunPage } from "../runs/RunPage";
import { RunsPage } from "../runs/RunsPage";
import { Icon } from "../ui/Icon";
import { Empty } from "../ui/states";
import { Toasts } from "../ui/toasts";
import { UsagePage } from "../usage/UsagePage";
import { storedTheme, switchTheme } from "./theme";

const AREAS = ["inbox", "runs", "chat", "agents", "usage"] as const;
const MAX_COUNT = 99;

export function Shell({ session }: { session: Session }) {
  const route = useRoute();
  const inbox = useGet<Page<PendingItem>>("v1/pending", { limit: MAX_COUNT + 1 }, 3000);
  const count = inbox.data?.items.length ?? 0;
  const main = useRef<HTMLElement>(null);

  // If the link that was followed is gone, the keyboard goes on from the top of the new view.
  useEffect(() => {
    main.current?.scrollTo(0, 0);
    if (document.activeElement === document.body) main.current?.focus();
  }, [route.area, route.id]);

  return (
    <div class="shell">
      <button type="button" class="skip" onClick={() => main.current?.focus()}>
        Skip to the content
      </button>
      <a class="brand" href={href("inbox")}>
        <img src="console/static/icon.svg" alt="" width={26} height={26} />
        agentkit
      </a>
      <nav class="areas" aria-label="Areas">
        {AREAS.map((area) => (
          <a key={area} href={href(area)} aria-current={route.area === area ? "page" : undefined}>
            <Icon name={area} />
            {humanize(area)}
            {area === "inbox" && count > 0 && (
              <span class="count">{count > MAX_COUNT ? `${MAX_COUNT}+` : count}</span>
            )}
          </a>
        ))}
      </nav>
      <Account session={session} />
      <main ref={main} tabIndex={-1}>
        {inbox.error?.status === 0 && (
          <p class="offline" role="alert">
            The server cannot be reached, so this may be out of date. Trying again…
          </p>
        )}
        <View key={route.area} route={route} session={session} />
      </main>
      <Toasts />
    </div>
  );
}

function Account({ session }: { session: Session }) {
  const [theme, setTheme] = useState(storedTheme);
  return (
    <div class="account">
      <p>
        <strong>{session.user_id ?? "Operator"}</strong>
        <span class="soft">{session.tenant_id ?? "All tenants"}</span>
      </p>
      <button
        type="button"
        class="quiet"
        title={`Theme: ${theme}`}
        aria-label={`Theme: ${theme}`}
        onClick={() => setTheme(switchTheme(theme))}
      >
        <Icon name="theme" />
      </button>
      {getToken() && (
        <button
          type="button"
          class="quiet"
          title="Sign out"
          aria-label="Sign out"
          onClick={signOut}
        >
          <Icon name="exit" />
        </button>
      )}
    </div>
  );
}

function View({ route, session }: { route: Route; session: Session }) {
  const [error] = useErrorBoundary((caught) => console.error(caught));
  if (error) {
    return (
      <Empty icon="alert" title="The console could not show this page">
        <p>{String(error)}</p>
        <button type="button" onClick={() => location.reload()}>
          Reload
        </button>
      </Empty>
    );
  }
  const { area, id, query } = route;
  switch (area) {
    case "inbox":
      return <InboxPage id={id} query={query} />;
    case "runs":
      return id ? <RunPage key={id} id={id} /> : <RunsPage query={query} session={session} />;
    case "chat":
      return <ChatPage name={id} sessionId={query.get("session")} session={session} />;
    case "agents":
      return id ? <AgentPage key={id} name={id} /> : <AgentsPage />;
    case "usage":
      return <UsagePage query={query} />;
    default:
      return (
        <Empty icon="alert" title="There is no such page">
          <a href={href("inbox")}>Go to the inbox</a>
        </Empty>
      );
  }
}
