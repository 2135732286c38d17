"""Many tasks at once, in a way that can be stopped and begun again."""

from collections import Counter, defaultdict
from contextlib import nullcontext
from itertools import count
from typing import Any

import anyio

from agentkit import AgentkitError, NotFound, Result, RunInfo, Task, Usage
from agentkit._cli._input import Line
from agentkit._cli._process import Brake
from agentkit._cli._program import Program
from agentkit._cli._results import error_data, how_to_answer, question, result_data
from agentkit._cli._terminal import FAILED, PAUSED, as_text, explain, note, progress, say, say_json


class Batch:
    """Results are printed in the order of the input, as soon as that order allows."""

    def __init__(
        self, program: Program, lines: list[Line], *, concurrency: int, retry: bool, as_json: bool
    ) -> None:
        self._program = program
        self._lines = lines
        self._concurrency = concurrency
        self._retry = retry
        self._as_json = as_json
        self._durable = program.runtime.durable
        self._sessions: defaultdict[object, anyio.Lock] = defaultdict(anyio.Lock)
        self._paused: dict[object, Line] = {}  # by session
        self._held: dict[int, Result[Any] | AgentkitError | Line] = {}
        self._printed = 0
        self._counts: Counter[str] = Counter()
        self._earlier = 0
        self._usage = Usage()

    async def run(self, brake: Brake) -> int:
        await self._program.start()
        queue = enumerate(self._lines)

        async def work() -> None:
            for place, line in queue:
                if brake.signal is not None:
                    await anyio.sleep_forever()
                try:
                    self._held[place] = await self._perform(line)
                except AgentkitError as error:
                    self._held[place] = error
                while self._printed in self._held:
                    self._print(self._printed)
                    self._printed += 1
                advance()

        with progress(len(self._lines)) as advance:
            async with anyio.create_task_group() as tasks:
                for _ in range(min(self._concurrency, len(self._lines))):
                    tasks.start_soon(work)
        self._summarise()
        return FAILED if self._counts["failed"] else PAUSED if self._counts["paused"] else 0

    def stopped(self) -> None:
        for place in sorted(self._held):
            self._print(place)
        self._summarise()
        if self._durable:
            note("Interrupted. The same command goes on from here.")
        else:
            note("Interrupted. With --store, a batch goes on where it stopped.")

    async def _perform(self, line: Line) -> Result[Any] | Line:
        """Its result, or else the earlier line of its session that waits for a person."""
        if not isinstance(line.task, Task):
            raise line.task
        options = line.options.copy()
        turn: Any = nullcontext()
        session = repr([options.get(name) for name in ("tenant_id", "user_id", "session_id")])
        if named := isinstance(options.get("session_id"), str):  # turns keep the file's order
            turn = self._sessions[session]
        async with turn:
            if session in self._paused:
                return self._paused[session]
            if self._durable and isinstance(first := options["run_id"], str):
                options["run_id"] = await self._current_try(first)
            runtime, agent = self._program.runtime, self._program.agent
            result = await runtime.submit(agent, line.task, stream=False, **options).result()
            if named and result.status == "paused":
                self._paused[session] = line
            return result

    async def _current_try(self, first: str) -> str:
        """A failed run is final, so each retry has an id of its own: `first.2`, `first.3`..."""
        run_id, stored = first, await self._stored(first)
        for number in count(2):
            if stored is None or stored.status not in ("failed", "cancelled"):
                break
            following = await self._stored(f"{first}.{number}")
            in_doubt = stored.result and any(call.in_doubt for call in stored.result.calls)
            if following is None and (in_doubt or not self._retry):
                break
            run_id, stored = f"{first}.{number}", following
        self._earlier += stored is not None and stored.status not in ("running", "paused")
        return run_id

    async def _stored(self, run_id: str) -> RunInfo | None:
        try:
            return await self._program.runtime.inspect(run_id)
        except NotFound:
            return None

    def _print(self, place: int) -> None:
        line, outcome = self._lines[place], self._held.pop(place)
        error: Exception | None
        if isinstance(outcome, Result):
            data, error = result_data(outcome), outcome.error
            self._usage += outcome.usage
            for item in outcome.pending:
                note(f"line {line.number}: paused: item {item.id}, {question(item)}")
        elif isinstance(outcome, Line):
            data, error = {"status": "waiting", "output": None, "error": None}, None
            note(f"line {line.number}: waiting for line {outcome.number} of its session")
        else:
            data, error = (
                {"status": "failed", "output": None, "error": error_data(outcome)},
                outcome,
            )
        self._counts[data["status"]] += 1
        if error is not None:
            note(f"line {line.number}: error: {explain(error)}")
        if self._as_json:
            say_json({"line": line.number} | ({} if line.id is None else {"id": line.id}) | data)
        elif data["status"] == "completed":
            say(f"{line.number}: {as_text(data['output'])}".replace("\n", "\n   "))

    def _summarise(self) -> None:
        counts = self._counts + Counter(unfinished=len(self._lines) - self._counts.total())
        text = ", ".join(f"{n:,} {status}" for status, n in sorted(counts.items())) or "No tasks"
        if self._earlier:
            text += f" ({self._earlier:,} from the store)"
        if self._usage.total_tokens:
            text += f"; {self._usage.total_tokens:,} tokens, ${self._usage.usd:.4f}"
        note(text + ".")
        if counts["paused"]:
            note(how_to_answer(self._program.runtime, "run this command again"))
