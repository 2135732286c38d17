"""The tools that every loop agent has.

Making a tool is slow compared with making an agent, so all agents share these. The docstring of
each tool is the description that models are sent.
"""

from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any, cast

import anyio

from agentkit import Context, Tool, ToolError, tool
from agentkit.plugin import suggest
from agentkit_loop._bundle import read_bundled
from agentkit_loop._prompt import render_skill
from agentkit_loop._skill import Skill
from agentkit_loop._stores import AgentStores

if TYPE_CHECKING:
    from agentkit_loop._agent import LoopAgent

CURRENT_STORES: ContextVar[AgentStores] = ContextVar("agentkit_loop_stores")
"""The stores of the turn whose tool calls are running. The memory tools read and write these."""
_RECALL_LIMIT = 8


@cache
def memory_tools() -> dict[str, Tool]:
    return {f.__name__: tool(f, idempotent=True) for f in (remember, recall, forget)}


@cache
def skill_tools() -> dict[str, Tool]:
    return {f.__name__: tool(f, idempotent=True) for f in (load_skill, read_skill_file)}


async def remember(key: str, value: str, ctx: Context[Any]) -> str:
    """Save a lasting fact about the user under a short key. The same key replaces it."""
    with ctx.span("create_memory", {"gen_ai.operation.name": "create_memory"}):
        await CURRENT_STORES.get().facts.change_once(ctx, key, value)
    return "Remembered."


async def recall(query: str, ctx: Context[Any]) -> Any:
    """Search all that is remembered about the user, and get the best matches in full."""
    with ctx.span("search_memory", {"gen_ai.operation.name": "search_memory"}):
        facts = await CURRENT_STORES.get().memory.search(
            query, user_id=ctx.user_id, tenant_id=ctx.tenant_id, limit=_RECALL_LIMIT
        )
    return [{"key": fact.key, "value": fact.value} for fact in facts] or "Nothing matches."


async def forget(key: str, ctx: Context[Any]) -> str:
    """Delete the remembered fact that has this key."""
    with ctx.span("delete_memory", {"gen_ai.operation.name": "delete_memory"}):
        found = await CURRENT_STORES.get().facts.change_once(ctx, key, None)
    if not found:
        raise ToolError(f"No fact has the key {key!r:.200}. Use recall to find its key.")
    return "Forgotten."


async def load_skill(name: str, ctx: Context[Any]) -> str:
    """Get a skill's instructions and tools. Do so before a task that the skill covers."""
    return await skill_text(_find_skill(ctx, name))


def read_skill_file(skill: str, path: str, ctx: Context[Any], offset: int = 0) -> str:
    """Read a text file of a skill, by its path in the skill's folder, from a character offset."""
    if (folder := _find_skill(ctx, skill).folder) is None:
        raise ToolError(f"Skill {skill!r} has no files.")
    text, start = read_bundled(folder, path), max(offset, 0)
    end = start + max(1, (_agent(ctx).max_tool_output or len(text) * 2) // 2)
    rest = f"\n[The file goes on. Call again with offset={end}.]" if end < len(text) else ""
    return text[start:end] + rest


async def skill_text(skill: Skill) -> str:
    """Render a skill. If that has to list a folder, it is done in a thread."""
    if skill.folder is None:
        return render_skill(skill)
    return await anyio.to_thread.run_sync(render_skill, skill)


def _agent(ctx: Context[Any]) -> "LoopAgent[Any]":
    return cast("LoopAgent[Any]", ctx.agent)


def _find_skill(ctx: Context[Any], name: str) -> Skill:
    skills = _agent(ctx).skills
    if name not in skills:
        raise ToolError(f"There is no skill {name!r:.200}. {suggest(name, skills.names())}")
    return skills[name]
