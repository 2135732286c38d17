"""A file reaches the agent and the model, and its content is stored once for as long as needed."""

import dataclasses
import random

import anyio
import pytest

from agentkit import (
    DataError,
    File,
    FunctionAgent,
    Image,
    MemoryStore,
    Queue,
    RunConflict,
    Runtime,
    StoreError,
    Task,
    ToolError,
    UsageError,
    tool,
)
from agentkit.plugin import FileStore
from agentkit.testing import FakeClock, ScriptedModel
from agentkit_loop import LoopAgent
from tests.conversations.helpers import stored_text, watched
from tests.doubles import SlowStore, approve_and_resume, at_once, two_runtimes
from tests.loop.script import SAM, by_position, call, looping, results, started
from tests.outages import Unsteady, at_each_store_call
from tests.support import agent, bank, jumping_clock

CONTENT = random.Random(1).randbytes(3000)
BILL = File.from_bytes(CONTENT, "application/pdf", name="bill.pdf")
PHOTO = Image.from_bytes(CONTENT, "image/png")
ASK = Task("Is this right?", files=[BILL])


async def copies(store):
    return (await stored_text(store)).count(BILL.base64)


def attachments(messages):
    contents = [message.content for message in messages if not isinstance(message.content, str)]
    return [part for content in contents for part in content if isinstance(part, File | Image)]


def reader(**options):
    return FunctionAgent(lambda task: task.files[0].data == CONTENT, name="reader", **options)


async def test_one_copy_serves_all_steps_turns_handoffs_and_forks_until_the_last_is_gone(runtime):
    fetch = tool(lambda: [BILL, "and", PHOTO], name="fetch")
    billing = LoopAgent("billing", model=ScriptedModel(["b1", "b2", "b3"]))
    replies = call("fetch"), "a1", call("transfer_to_billing")
    helper = await started(runtime, *replies, tools=[fetch], handoffs=[billing])
    await (await runtime.submit(helper, ASK, run_id="r", record_events=True, **SAM)).result()
    assert results(helper)[0].text == "[attached: bill.pdf]\nand\n[attached: image]"
    assert all(len(event.to_json()) < 3000 for event in await watched(runtime, "r"))
    await helper.run(ASK, **SAM)
    fork = await helper.sessions.fork("s", user_id="sam")
    assert await copies(runtime.store) == 1
    await runtime.prune(older_than=0)
    await helper.sessions.delete("s", user_id="sam")
    await helper.run("And now?", user_id="sam", session_id=fork)
    seen = attachments(billing.model.requests[-1].messages)
    assert seen == [BILL, BILL, PHOTO, BILL] and seen[0].data == CONTENT
    assert attachments(await helper.sessions.messages(fork, user_id="sam"))[0].data == CONTENT
    await runtime.prune(older_than=0, sessions=True)
    assert [e.key for e in await runtime.store.list("file")] == []
    assert await copies(runtime.store) == 0


async def test_files_are_there_after_a_pause_in_another_process(shared_store):
    @dataclasses.dataclass
    class Invoice:
        pdf: File

    @tool
    async def typed() -> Invoice:
        return Invoice(BILL)

    untyped = tool(lambda: {"pdf": BILL}, name="untyped")

    @agent()
    async def worker(task, ctx):
        files = [task.files[0], (await typed.call(ctx)).pdf, (await untyped.call(ctx))["pdf"]]
        await ctx.confirm("Go on?")
        return [file.data == CONTENT for file in files]

    async with Runtime(store=shared_store) as first:
        await first.start(worker)
        paused = await worker.run(ASK, user_id="sam")
    async with Runtime(store=shared_store) as second:
        await second.start(worker)
        assert (await approve_and_resume(second, paused)).output == [True] * 3
        assert await copies(second.store) == 1


async def test_a_retry_keeps_the_files_after_the_failed_run_is_pruned(runtime):
    failures = [ToolError("not yet")]
    fetch = tool(lambda: BILL, name="fetch", once=True)

    @tool(idempotent=True)
    async def check() -> None:
        if failures:
            raise failures.pop()

    @agent()
    async def worker(task, ctx):
        files = [task.files[0], await fetch.call(ctx), await fetch.call(ctx)]
        await check.call(ctx)
        await ctx.confirm("Go on?")
        return [file.data == CONTENT for file in files]

    await runtime.start(worker)
    paused = await runtime.retry((await worker.run(ASK, user_id="sam")).run_id)
    assert await copies(runtime.store) == 1
    await runtime.prune(older_than=0)
    assert (await approve_and_resume(runtime, paused)).output == [True] * 3


async def test_an_undo_gets_the_content_of_the_file_that_its_call_returned(runtime):
    async def undo(arguments, output, ctx):
        undone.append(output.data)

    undone, fetch = [], tool(lambda: BILL, name="fetch", undo=undo)

    @agent(tools=[fetch], undo_on_failure=True)
    async def worker(ctx):
        await fetch.call(ctx)
        raise ToolError("It failed.")

    await runtime.start(worker)
    await worker.run("go")
    assert undone == [CONTENT]


async def test_checking_a_run_that_has_files_writes_nothing(shared_store):
    fetch = tool(lambda: BILL, name="fetch")

    @agent()
    async def worker(task, ctx):
        assert task.files[0].data == (await fetch.call(ctx)).data
        await ctx.confirm("Go on?")

    async with Runtime(store=shared_store) as first:
        await first.start(worker)
        await worker.run(ASK)
    async with Runtime(store=shared_store) as second:
        before = await stored_text(second.store)
        assert [check.ok for check in await second.check_runs(worker)] == [True]
        assert await stored_text(second.store) == before


async def test_a_file_inside_a_tools_output_is_attached_and_not_spelled_out():
    helper = looping(call("fetch"), "ok", tools=[tool(lambda: {"pdf": BILL}, name="fetch")])
    await helper.run("go")
    assert results(helper)[0].text == '{"pdf":"[attached: bill.pdf]"}'
    assert attachments(results(helper)) == [BILL]


async def test_a_turn_that_is_cancelled_while_paused_keeps_its_file(runtime):
    helper = await started(runtime, call("pay", cents=1), "ok", tools=[bank(approval=True)[0]])
    await runtime.cancel((await helper.run(ASK, **SAM)).run_id)
    await runtime.prune(older_than=0)
    await helper.run("Never mind.", **SAM)
    assert attachments(helper.model.requests[-1].messages)[0].data == CONTENT


async def test_a_separate_session_store_has_its_own_copy():
    sessions = MemoryStore()
    for reply in ("a1", "a2"):
        async with Runtime() as runtime:
            helper = await started(runtime, reply, sessions=sessions)
            await helper.run(ASK if reply == "a1" else "And now?", **SAM)
    assert attachments(helper.model.requests[0].messages)[0].data == CONTENT
    assert await copies(sessions) == 1


async def test_messages_with_files_can_begin_another_session(runtime):
    helper = await started(runtime, "a1", "a2")
    await helper.run(ASK, **SAM)
    history = await helper.sessions.messages("s", user_id="sam")
    await helper.run("And now?", history=history, user_id="sam")
    assert attachments(helper.model.requests[1].messages)[0].data == CONTENT
    assert await copies(runtime.store) == 1


@pytest.mark.parametrize("same_store", [True, False])
async def test_a_remote_agent_gets_the_content(same_store):
    async with two_runtimes(same_store=same_store) as (near, far):
        await far.start(reader())
        assert (await near.remote("reader").run(ASK)).output is True
        assert await copies(near.store) == await copies(far.store) == 1


async def test_queued_and_scheduled_runs_get_the_content():
    with FakeClock() as clock:
        async with Runtime(store=MemoryStore()) as runtime:
            await runtime.start(worker := reader())
            await runtime.submit(worker, ASK, queue=Queue("q", concurrency=1))
            await runtime.schedule("often", worker, ASK, every=60)
            await clock.advance(61)
            runs = await runtime.runs()
            assert [(await runtime.wait(run.run_id)).output for run in runs] == [True, True]


async def test_a_file_that_a_guard_adds_is_stored_once(runtime):
    await runtime.start(worker := reader(input_guard=lambda task, ctx: ASK))
    assert (await worker.run("go")).output is True
    assert await copies(runtime.store) == 1


async def test_each_user_has_a_copy_that_only_their_erasure_deletes(runtime):
    helper = await started(runtime, "a1", "a2")
    for user_id in ("sam", "kim"):
        await helper.run(ASK, user_id=user_id, session_id="s")
    assert await copies(runtime.store) == 2
    await runtime.erase(user_id="sam")
    assert await copies(runtime.store) == 1 and "sam" not in await stored_text(runtime.store)


async def test_a_listed_file_has_no_content_and_only_its_user_can_use_it_again(runtime):
    await runtime.start(worker := reader())
    task = (await runtime.inspect((await worker.run(ASK, user_id="sam")).run_id)).task
    assert task.files == [BILL] and task.files[0].size == 3000
    with pytest.raises(DataError, match="not loaded"):
        _ = task.files[0].data
    assert (await worker.run(task, user_id="sam")).output is True
    with pytest.raises(DataError, match="not in the store"):
        (await worker.run(task, user_id="kim")).unwrap()


async def test_a_run_id_belongs_to_the_content_of_its_files(runtime):
    await runtime.start(worker := reader())
    for _ in range(2):
        assert (await worker.run(ASK, run_id="r")).output is True
    other = File.from_bytes(b"other", "application/pdf", name="bill.pdf")
    with pytest.raises(RunConflict):
        await worker.run(dataclasses.replace(ASK, files=[other]), run_id="r")


async def test_a_store_in_memory_forgets_files_with_their_runs():
    async with Runtime(keep_runs=1) as runtime:
        helper = await started(runtime, "a1", "a2")
        await helper.run(ASK)
        await helper.run("Something else.")
        assert await copies(runtime.store) == 0


async def test_pruning_deletes_the_file_of_a_run_that_was_never_stored():
    with FakeClock() as clock:
        async with Runtime(store=(store := Unsteady(MemoryStore()))) as runtime:
            await runtime.start(worker := reader())
            store.fail("commit", "run/")
            assert isinstance((await worker.run(ASK)).error, StoreError)
            await runtime.prune(older_than=0)
            assert await copies(store.store) == 1
            await clock.advance(7200)
            await runtime.prune(older_than=0)
            assert await copies(store.store) == 0


@pytest.mark.parametrize("landing", [False, True])
async def test_no_failure_of_the_store_loses_or_doubles_a_file(landing):
    async def story(store):
        fetch = tool(lambda: BILL, name="fetch", idempotent=True)
        helper = LoopAgent("helper", model=by_position(call("fetch"), "ok"), tools=[fetch])
        async with Runtime(store=store) as runtime:
            await runtime.start(helper)
            store.armed = True
            await helper.run(ASK, run_id="r", **SAM)
            store.armed = False
            assert (await helper.run(ASK, run_id="r", **SAM)).output == "ok"
            messages = await helper.sessions.messages("s", user_id="sam")
        assert [file.data for file in attachments(messages)] == [CONTENT] * 2
        assert await copies(store.store) == 1

    await at_each_store_call(story, landing=landing)


@jumping_clock
async def test_holders_that_come_and_go_at_once_never_lose_or_leave_a_content():
    files, rng = FileStore(store := SlowStore()), random.Random(2)
    owner, numbers = {"tenant_id": None, "user_id": "sam"}, iter(range(99))

    async def use():
        holder = f"run/{next(numbers)}"
        await anyio.sleep(rng.random())
        kept = await files.keep([BILL.to_data()], holder=holder, **owner)
        await anyio.sleep(rng.random() / 50)
        assert await files.load(kept, **owner) == [BILL.to_data()]
        await files.release(holder)

    await at_once(40, use)
    assert await stored_text(store.store) == "[]"


async def test_a_file_of_the_largest_size_goes_through_and_a_larger_one_is_refused(tmp_path):
    (path := tmp_path / "big.pdf").write_bytes(b"x" * 10 * 2**20)
    big = File.from_path(path)
    assert (big.name, big.media_type) == ("big.pdf", "application/pdf")
    helper = looping(call("fetch"), "ok", tools=[tool(lambda: [big, big], name="fetch")])
    assert (await helper.run(Task("go", files=[big, big]))).ok
    assert attachments(helper.model.requests[1].messages) == [big] * 4
    path.write_bytes(b"x" * (10 * 2**20 + 1))
    with pytest.raises(DataError, match="'big.pdf' is larger than the limit of 10 MiB"):
        File.from_path(path)


async def test_an_empty_file_is_a_file(runtime):
    await runtime.start(worker := FunctionAgent(lambda task: len(task.files[0].data), name="w"))
    assert (await worker.run(Task("", files=[File.from_bytes(b"", "text/plain")]))).output == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: File.from_bytes("text", "text/plain"),
        lambda: File.from_bytes(b"", "pdf"),
        lambda: File.from_bytes(b"", "text/plain", name="x" * 300),
        lambda: File(b"bytes"),
        lambda: Task("go", files=BILL),
        lambda: Task("go", files=["bill.pdf"]),
    ],
)
def test_bad_files_are_refused(make):
    with pytest.raises(UsageError):
        make()


async def test_loading_a_file_that_was_kept_for_another_user_is_refused():
    files = FileStore(MemoryStore())
    kept = await files.keep(ASK.to_data(), holder="note", tenant_id=None, user_id="kim")
    assert await files.load(kept, tenant_id=None, user_id="kim") == ASK.to_data()
    with pytest.raises(DataError, match="belongs to another user"):
        await files.load(kept, tenant_id=None, user_id="sam")
