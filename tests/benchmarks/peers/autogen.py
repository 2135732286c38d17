"""autogen-core, on its single-threaded runtime."""

from dataclasses import dataclass

from autogen_core import (
    AgentId,
    MessageContext,
    RoutedAgent,
    SingleThreadedAgentRuntime,
    TopicId,
    TypeSubscription,
    message_handler,
)

from tests.benchmarks import workloads


@dataclass
class Number:
    value: int


class Incrementer(RoutedAgent):
    @message_handler
    async def increment(self, message: Number, ctx: MessageContext) -> Number:
        return Number(message.value + 1)


async def pingpong():
    runtime, receiver = SingleThreadedAgentRuntime(), AgentId("incrementer", "default")
    await Incrementer.register(runtime, receiver.type, lambda: Incrementer("Adds one."))

    async def increment(number):
        return (await runtime.send_message(Number(number), receiver)).value

    runtime.start()
    try:
        return await workloads.round_trips(increment)
    finally:
        await runtime.stop_when_idle()


async def fanout():
    runtime, topic, received = SingleThreadedAgentRuntime(), TopicId("news", "default"), []

    class Subscriber(RoutedAgent):
        @message_handler
        async def receive(self, message: Number, ctx: MessageContext) -> None:
            received.append(message.value)

    for n in range(workloads.SUBSCRIBERS):
        await Subscriber.register(runtime, f"subscriber{n}", lambda: Subscriber("Listens."))
        await runtime.add_subscription(TypeSubscription(topic.type, f"subscriber{n}"))

    async def publish(numbers):
        runtime.start()
        for number in numbers:
            await runtime.publish_message(Number(number), topic)
        await runtime.stop_when_idle()

    return await workloads.deliveries(publish, received)


if __name__ == "__main__":
    workloads.main(pingpong, fanout)
