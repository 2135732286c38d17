"""An agent's input guard and output guard. What they return is recorded."""

import dataclasses
import logging
from typing import Any

from agentkit._runs._agent import Guard
from agentkit._runs._background import CURRENT_CONTEXT
from agentkit._runs._failures import run_guard
from agentkit._runs._output import output_as_data, typed_output
from agentkit._runs._scope import Operation, Scope
from agentkit._storage._records import Record
from agentkit._tracing._attributes import as_text
from agentkit._values._errors import AgentkitError, PolicyDenied
from agentkit._values._events import MessageEnded, TextEvent
from agentkit._values._files import has_files
from agentkit._values._json import new_id
from agentkit._values._task import Task

log = logging.getLogger("agentkit")


def drop_partial_output(error: BaseException) -> None:
    """Take the text that no guard has seen out of an error, and out of those that caused it."""
    errors = [error]
    for each in errors:  # the list grows meanwhile
        if isinstance(each, AgentkitError):
            each.partial_output = None
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        errors += [e for e in (each.__cause__, *members) if e is not None and e not in errors]


class _Guarding(Operation[Any]):
    """One call of a guard. Its record is optional, so a deploy may add or remove the guard."""

    blocks_pause = checks_replay_first = stored_at_once = False
    is_optional = has_inner_records = True

    def __init__(self, caller: Scope, which: str, guard: Guard) -> None:
        key, config = caller.next_key(f"ctx.guard:{which}"), caller.config.copy()
        config.text_guards += 1  # a model that the guard asks is not speaking to the user
        scope = Scope(
            caller.run, key, config, caller.state, caller.enclosing_calls, caller.inside_tool
        )
        super().__init__(scope, key)
        self._guard = guard
        self._label = f"The {which} guard of agent {caller.state.agent.name!r}"

    async def _call_guard(self, value: object) -> Any:
        token = CURRENT_CONTEXT.set(ctx := self.scope.new_context())
        try:
            guarded = await run_guard(self._label, self._guard, value, ctx)
        except PolicyDenied as denial:
            # The cause may quote the unguarded value, and would go wherever the result goes.
            if denial.__cause__ is not None:
                log.error("%s raised", self._label, exc_info=denial.__cause__)
            denial.__cause__ = denial.__context__ = None
            raise
        finally:
            CURRENT_CONTEXT.reset(token)
        if guarded is None and value is not None:
            raise PolicyDenied(f"{self._label} returned None. It must return the value to use.")
        if isinstance(guarded, bool) and not isinstance(value, bool):
            raise PolicyDenied(
                f"{self._label} returned {guarded}. It must return the value to use, or raise "
                "PolicyDenied."
            )
        return guarded


class InputGuarding(_Guarding):
    """Its record holds only the fields of the task that the guard changed."""

    def __init__(self, caller: Scope, guard: Guard, task: Task[Any]) -> None:
        super().__init__(caller, "input", guard)
        self._task = task
        self._before = task.to_data()

    async def execute(self) -> Record:
        guarded = await self._call_guard(dataclasses.replace(self._task))  # it may change a copy
        if isinstance(guarded, str):
            guarded = dataclasses.replace(self._task, prompt=guarded)
        if not isinstance(guarded, Task):
            raise PolicyDenied(
                f"{self._label} must return a Task or a prompt, but returned a value of type "
                f"{type(guarded).__name__}."
            )
        before, after = self._before, guarded.to_data()
        names = [name for name in before | after if before.get(name) != after.get(name)]
        changed, run = {name: after.get(name) for name in names}, self.scope.run
        if has_files(changed):
            changed = await run.suspend_on_outage(run.files.keep(changed))
        return {"changed": changed}

    def value(self) -> Task[Any]:
        if not (changed := self.record["changed"]):
            return self._task
        fields = {name: each for name, each in (self._before | changed).items() if each is not None}
        task = Task.from_data(fields)
        # The caller reads the output as the type that it asked for, whatever the guard says.
        task.output_type, task.output_schema = self._task.output_type, self._task.output_schema
        return task


class OutputGuarding(_Guarding):
    """Listeners have seen none of the agent's text, so they are sent what the guard returns."""

    def __init__(self, caller: Scope, guard: Guard, output: object) -> None:
        super().__init__(caller, "output", guard)
        self._caller = caller
        self._output = output
        self._has_run = False

    async def execute(self) -> Record:
        self._output, self._has_run = await self._call_guard(self._output), True
        data, caller = self._as_data(self._output), self._caller
        if caller.config.observers and caller.config.text_guards == 1 and data not in (None, ""):
            message_id = new_id() if caller.config.wants_all_events else None
            source = caller.event_source()
            caller.emit(TextEvent(**source, text=as_text(data), message_id=message_id))
            if message_id is not None:
                caller.emit(MessageEnded(**source, message_id=message_id))
        return {"value": data}

    def value(self) -> Any:
        state, data = self.scope.state, self.record["value"]
        if not self._has_run and self._as_data(self._output) != data:
            self._output = typed_output(state.agent, state.task, data, state.output_type)
        state.guarded = (self._output,)
        return self._output

    def _as_data(self, output: object) -> Any:
        state = self.scope.state
        return output_as_data(state.agent, state.task, output, state.output_type)
