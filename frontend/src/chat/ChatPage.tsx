import { useEffect, useRef } from "preact/hooks";
import type { AcceptedRun, AgentSummary, Page, RunSummary, Session } from "../api/types";
import { shorten } from "../lib/format";
import { refreshAll, useGet } from "../lib/live";
import { href, navigate } from "../lib/router";
import { hasEnded } from "../runs/status";
import { Icon } from "../ui/Icon";
import { PageHeader } from "../ui/layout";
import { Empty, Loaded } from "../ui/states";
import { Composer } from "./Composer";
import { Turn } from "./Turn";

const MAX_TURNS = 50;
const NEAR_THE_END = 80;

interface Props {
  name: string | null;
  sessionId: string | null;
  session: Session;
}

export function ChatPage({ name, sessionId, session }: Props) {
  const live = useGet<AgentSummary[]>("console/api/agents", {}, 30_000);
  return (
    <Loaded live={live}>
      {(agents) => {
        const agent = name ? agents.find((each) => each.name === name) : agents[0];
        return agent ? (
          <Chat agents={agents} agent={agent} sessionId={sessionId} session={session} />
        ) : (
          <Empty icon="agents" title={name ? "There is no such agent" : "No agent is served"}>
            <a href={href("agents")}>See the agents</a>
          </Empty>
        );
      }}
    </Loaded>
  );
}

function Chat({
  agents,
  agent,
  sessionId,
  session,
}: Omit<Props, "name"> & { agents: AgentSummary[]; agent: AgentSummary }) {
  const turns = useGet<Page<RunSummary>>(sessionId && "v1/runs", {
    session_id: sessionId,
    roots_only: true,
    limit: MAX_TURNS,
  });

  function onSent(run: AcceptedRun) {
    navigate(href("chat", agent.name, { session: run.session_id }), { replace: true });
    refreshAll();
  }

  return (
    <div class="chat">
      <PageHeader title="Chat">
        <select
          aria-label="Agent"
          value={agent.name}
          onChange={(event) => navigate(href("chat", event.currentTarget.value))}
        >
          {agents.map(({ name }) => (
            <option key={name}>{name}</option>
          ))}
        </select>
        <Conversations agent={agent} sessionId={sessionId} session={session} />
        <a class="button" href={href("chat", agent.name)}>
          <Icon name="plus" />
          New
        </a>
      </PageHeader>
      {sessionId ? (
        <Loaded live={turns}>
          {(page) => <Turns key={sessionId} page={page} sessionId={sessionId} />}
        </Loaded>
      ) : (
        <Empty icon="chat" title={`Talk to ${agent.name}`}>
          {agent.description && <p>{agent.description}</p>}
          <p>Each message starts a real run, which uses the agent's real tools.</p>
        </Empty>
      )}
      <Composer
        agent={agent}
        sessionId={sessionId}
        openRun={turns.data?.items.find((run) => !hasEnded(run))}
        onSent={onSent}
      />
    </div>
  );
}

/** The operator's own recent conversations with an agent. */
function Conversations({
  agent,
  sessionId,
  session,
}: Omit<Props, "name"> & { agent: AgentSummary }) {
  const query = { agent: agent.name, user_id: session.user_id, roots_only: true };
  const runs = useGet<Page<RunSummary>>("v1/runs", query, 30_000).data?.items ?? [];
  const own = runs.filter((run) => run.session_id?.startsWith(session.id_prefix));
  const firstPrompts = new Map(own.map((run) => [run.session_id ?? "", run.prompt]));
  return firstPrompts.size ? (
    <select
      aria-label="Conversation"
      value={firstPrompts.has(sessionId ?? "") ? (sessionId ?? "") : ""}
      onChange={(event) =>
        navigate(href("chat", agent.name, { session: event.currentTarget.value }))
      }
    >
      <option value="">Earlier chats</option>
      {[...firstPrompts].map(([id, prompt]) => (
        <option key={id} value={id}>
          {shorten(prompt, 40) || "A chat with no text"}
        </option>
      ))}
    </select>
  ) : null;
}

function Turns({ page, sessionId }: { page: Page<RunSummary>; sessionId: string }) {
  const [scroller, list] = [useRef<HTMLDivElement>(null), useRef<HTMLOListElement>(null)];
  // Follow the reply as it grows, unless the person has scrolled up to read something else.
  useEffect(() => {
    const [box, content] = [scroller.current, list.current];
    if (!box || !content) return;
    let lastHeight = 0;
    const observer = new ResizeObserver(() => {
      const wasAtTheEnd = box.scrollTop + box.clientHeight > lastHeight - NEAR_THE_END;
      if (wasAtTheEnd) box.scrollTop = box.scrollHeight;
      lastHeight = box.scrollHeight;
    });
    observer.observe(content);
    return () => observer.disconnect();
  }, [scroller, list]);
  return (
    <div ref={scroller} class="turns" role="log" aria-label="Conversation so far">
      <ol ref={list}>
        {page.next && (
          <li class="hint">
            Only the last {MAX_TURNS} turns are shown.{" "}
            <a href={href("runs", null, { session_id: sessionId })}>See all runs</a>
          </li>
        )}
        {!page.items.length && <li class="hint">This conversation has no stored turns.</li>}
        {page.items.toReversed().map((run) => (
          <Turn key={run.run_id} run={run} />
        ))}
      </ol>
    </div>
  );
}
