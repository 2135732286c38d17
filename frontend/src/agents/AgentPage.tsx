import type { AgentDetails } from "../api/types";
import { useGet } from "../lib/live";
import { href } from "../lib/router";
import { Icon } from "../ui/Icon";
import { Card, PageHeader, Table } from "../ui/layout";
import { Callout, Loaded } from "../ui/states";
import { StateBadge } from "./AgentsPage";
import { Panel } from "./Panel";

export function AgentPage({ name }: { name: string }) {
  const live = useGet<AgentDetails>("console/api/agent", { name }, 10_000);
  return (
    <div class="page">
      <Loaded live={live}>
        {(agent) => (
          <>
            <PageHeader
              back={["Agents", href("agents")]}
              title={agent.name}
              badge={<StateBadge agent={agent} />}
              subtitle={[agent.design, `version ${agent.version}`, agent.description]
                .filter(Boolean)
                .join(" · ")}
            >
              <a class="button" href={href("runs", null, { agent: name, children: 1 })}>
                <Icon name="runs" />
                Its runs
              </a>
              <a class="button" href={href("chat", name)}>
                <Icon name="chat" />
                Chat with it
              </a>
            </PageHeader>
            {agent.has_hidden_panels && (
              <Callout tone="plain">
                Some of this agent's state is shared by all tenants, so only an operator who has no
                tenant can see it.
              </Callout>
            )}
            {agent.panels.map((panel) => (
              <Panel key={panel.title} agent={name} panel={panel} />
            ))}
            <Tools agent={agent} />
            <Capabilities agent={agent} />
          </>
        )}
      </Loaded>
    </div>
  );
}

function Tools({ agent: { tools, tool_sources: sources } }: { agent: AgentDetails }) {
  return (
    <Card title="Tools">
      {tools.length ? (
        <Table columns={["Tool", "Description", "Properties"]}>
          {tools.map((tool) => (
            <tr key={tool.name}>
              <td class="mono">
                <strong>{tool.name}</strong>
                <span class="soft">({tool.parameters.join(", ")})</span>
              </td>
              <td class="prose">{tool.description}</td>
              <td>
                <span class="chips">
                  {tool.traits.map((trait) => (
                    <span key={trait} class="chip">
                      {trait}
                    </span>
                  ))}
                </span>
              </td>
            </tr>
          ))}
        </Table>
      ) : (
        <p class="padded soft">It has no tools of its own.</p>
      )}
      {sources.length > 0 && (
        <footer class="hint">In each run it also gets tools from: {sources.join(", ")}.</footer>
      )}
    </Card>
  );
}

function Capabilities({ agent: { capabilities } }: { agent: AgentDetails }) {
  return (
    <Card title="Capabilities">
      {capabilities.length ? (
        <Table columns={["Capability", "Description"]}>
          {capabilities.map(({ name, description }) => (
            <tr key={name}>
              <td>
                <strong>{name}</strong>
              </td>
              <td class="prose">{description}</td>
            </tr>
          ))}
        </Table>
      ) : (
        <p class="padded soft">It declares no capabilities.</p>
      )}
    </Card>
  );
}
