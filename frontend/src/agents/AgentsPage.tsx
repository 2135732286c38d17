import type { AgentSummary } from "../api/types";
import { plural } from "../lib/format";
import { useGet } from "../lib/live";
import { href } from "../lib/router";
import { Badge } from "../ui/Badge";
import { PageHeader } from "../ui/layout";
import { Empty, Loaded } from "../ui/states";

const MAX_CHIPS = 4;

export function AgentsPage() {
  const live = useGet<AgentSummary[]>("console/api/agents", {}, 10_000);
  return (
    <div class="page">
      <PageHeader title="Agents" subtitle="The agents that this server has started." />
      <Loaded live={live}>
        {(agents) =>
          agents.length ? (
            <ul class="agent-cards">
              {agents.map((agent) => (
                <AgentCard key={agent.name} agent={agent} />
              ))}
            </ul>
          ) : (
            <Empty icon="agents" title="No agent is started">
              <p>Agents appear here once the server has started them.</p>
            </Empty>
          )
        }
      </Loaded>
    </div>
  );
}

export function StateBadge({ agent }: { agent: AgentSummary }) {
  return agent.state === "running" ? <Badge status="ready" /> : <Badge status={agent.state} />;
}

function AgentCard({ agent }: { agent: AgentSummary }) {
  return (
    <li>
      <a class="card padded" href={href("agents", agent.name)}>
        <span class="spread">
          <h2 class="clip">{agent.name}</h2>
          <StateBadge agent={agent} />
        </span>
        <span class="hint">
          {agent.design} · {plural(agent.tool_count, "tool")}
        </span>
        <p class="clamp">{agent.description || agent.capabilities[0]?.description}</p>
        <span class="chips">
          {agent.capabilities.slice(0, MAX_CHIPS).map(({ name }) => (
            <span key={name} class="chip">
              {name}
            </span>
          ))}
          {agent.capabilities.length > MAX_CHIPS && (
            <span class="hint">and {agent.capabilities.length - MAX_CHIPS} more</span>
          )}
        </span>
      </a>
    </li>
  );
}
