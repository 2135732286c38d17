"""Stores the recipes and the cases of each agent."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentkit import BaseAgent, Context, Delete, Entry, Put, Task, Write
from agentkit.plugin import digest
from agentkit_blackboard._memory._cases import Case, case_of, may_go_on, with_case, without_details
from agentkit_blackboard._memory._features import task_features
from agentkit_blackboard._memory._recipes import (
    Observation,
    Recipe,
    can_share,
    draft,
    form,
    inputs_for,
    is_compiled,
    is_usable,
    revise,
    takes_all_from_task,
    tools_of,
)
from agentkit_blackboard._memory._rules import fits
from agentkit_blackboard._ownership import CASES, RECIPES, SHARED_CASES, SHARED_RECIPES, UserSpace
from agentkit_blackboard._writing import write

_MAX_RECIPES = 16
_MAX_OFFERED = 8


class ProcedureBook:
    """The recipes and cases that bear on one agent's task. A changed agent starts afresh."""

    def __init__(
        self,
        ctx: Context[Any],
        agent: BaseAgent[Any],
        task: Task[Any],
        *,
        assisted: bool,
        shared: bool,
    ) -> None:
        space = UserSpace.of(ctx).of_tenant() if shared else UserSpace.of(ctx)
        self._ctx = ctx
        self._store = space.store
        self._agent = agent
        self._task = task
        self._assisted = assisted
        self._shared = shared
        # All wordings share their cases, so that a refusal in one of them counts for the others.
        group = [agent.snapshot_id, task.capability, assisted]
        recipes_id = digest(group if assisted else [agent.snapshot_id, form(task)])
        self._recipes_key = space.key(SHARED_RECIPES if shared else RECIPES, recipes_id)
        self.cases_key = space.key(SHARED_CASES if shared else CASES, digest(group))

    async def find(self) -> list[Recipe]:
        """Return the recipes to run or to offer. The caller has to record them."""
        recipes = [
            each for each in _items(await self._store.get(self._recipes_key)) if is_usable(each)
        ]
        if self._assisted:
            return sorted(recipes, key=lambda each: -each["successes"])[:_MAX_OFFERED]
        recipes = [
            recipe
            for recipe in recipes
            if (inputs := inputs_for(recipe, self._task))
            and fits(recipe["inputs"], inputs, {})
            and not self._has_undo(recipe)
        ]
        if not recipes:
            return []
        cases = _items(await self._store.get(self.cases_key))
        features = task_features(self._task, with_words=True, shared=self._shared)
        return [recipe for recipe in recipes if may_go_on(recipe, cases, [features])]

    async def update(self, seen: Observation | None, outcomes: Mapping[str, bool]) -> None:
        """Learn from what the agent did, and count whether each named recipe succeeded."""

        async def change() -> tuple[None, Sequence[Write]]:
            stored = await self._store.get(self._recipes_key)
            recipes, writes = _items(stored), list[Write]()
            for recipe in recipes:
                if recipe["name"] in outcomes:
                    recipe["successes" if outcomes[recipe["name"]] else "failures"] += 1
            if seen is not None:
                self._learn(recipes, seen)
                stored_cases = await self._store.get(self.cases_key)
                case = case_of(seen, assisted=self._assisted, shared=self._shared)
                cases = with_case(_items(stored_cases), case)
                writes.append(_replacing(self.cases_key, cases, stored_cases))
            if recipes:
                writes.append(_replacing(self._recipes_key, recipes, stored))
            return None, writes

        await write(self._store, self._recipes_key, self._ctx, change)

    def _has_undo(self, recipe: Recipe) -> bool:
        """Calls that are made in the agent's place would not be undone when the agent fails."""
        return any(tool and tool.undo for tool in map(self._agent.tools.get, tools_of(recipe)))

    def _learn(self, recipes: list[Recipe], seen: Observation) -> None:
        if not (seen.is_example and seen.is_small and len(seen.calls) > 1):
            return
        if self._shared and not can_share(seen):
            return
        if self._assisted and not (seen.opened_session or takes_all_from_task(seen)):
            return  # A follow-up takes values from earlier turns, which would spoil the recipe.
        tools = [call.tool for call in seen.calls]
        for recipe in (each for each in recipes if tools_of(each) == tools):
            if self._assisted or inputs_for(recipe, seen.task) is not None:
                revise(recipe, seen)
                return
        if len(recipes) >= _MAX_RECIPES:
            recipes.remove(min(recipes, key=lambda each: each["successes"] + each["failures"]))
        recipe = draft(self._agent.name, seen, assisted=self._assisted, shared=self._shared)
        recipes.append(recipe | {"cases_key": self.cases_key})


def user_digest(user_id: str | None) -> str:
    return digest(user_id)


async def compiled_recipes(space: UserSpace) -> list[Recipe]:
    """Return the user's own recipes and then the tenant's, each with a copy of its `cases`."""
    prefixes = space.key(RECIPES), space.of_tenant().key(SHARED_RECIPES)
    entries = [entry for prefix in prefixes for entry in await space.store.list(prefix + "/")]
    recipes = [recipe for entry in entries for recipe in entry.value if is_compiled(recipe)]
    keys = dict.fromkeys(recipe["cases_key"] for recipe in recipes if "cases_key" in recipe)
    cases = {key: _items(await space.store.get(key)) for key in keys}
    return [recipe | {"cases": cases.get(recipe.get("cases_key"))} for recipe in recipes]


async def forgetting_procedures(space: UserSpace) -> list[Write]:
    """Return the writes that delete a user's recipes, and their part in the shared ones."""
    store, writes = space.store, list[Write]()
    for namespace in (RECIPES, CASES):
        writes += [Delete(entry.key) for entry in await store.list(space.key(namespace) + "/")]
    return [*writes, *await forgetting_shared(space)]


async def forgetting_shared(space: UserSpace) -> list[Write]:
    """Return the writes that take a user out of the recipes and cases that the tenant shares."""
    store, user, writes = space.store, user_digest(space.user_id), list[Write]()
    for entry in await store.list(space.of_tenant().key(SHARED_RECIPES) + "/"):
        recipes: list[Recipe] = entry.value
        if any(user in recipe["users"] for recipe in recipes):
            kept = [
                recipe | {"users": others}
                for recipe in recipes
                if (others := [each for each in recipe["users"] if each != user])
            ]
            writes.append(_replacing(entry.key, kept, entry))
    for entry in await store.list(space.of_tenant().key(SHARED_CASES) + "/"):
        cases: list[Case] = entry.value
        if any(case["user"] == user for case in cases):
            cases = [without_details(case) if case["user"] == user else case for case in cases]
            writes.append(_replacing(entry.key, cases, entry))
    return writes


def _items(entry: Entry | None) -> list[Any]:
    return entry.value if entry else []


def _replacing(key: str, value: object, earlier: Entry | None) -> Put:
    return Put(key, value, expect=earlier.version if earlier else 0)
