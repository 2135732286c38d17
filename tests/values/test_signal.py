import anyio

from agentkit.plugin import Signal


def test_a_signal_works_on_one_event_loop_after_another():
    signal, woken = Signal(), []

    async def wait():
        await signal.wait()
        woken.append(True)

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait)
            tasks.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
            signal.notify()
        with anyio.move_on_after(0.001):
            await wait()

    for backend in "asyncio", "trio", "asyncio", "asyncio":
        anyio.run(main, backend=backend)
    assert len(woken) == 8
