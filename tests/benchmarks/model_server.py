"""The counting model behind Chat Completions on loopback. It prints its URL."""

import asyncio
import json
import re

from tests.benchmarks import workloads


async def answer(body):
    last = json.loads(body)["messages"][-1]
    message = {"role": "assistant", "content": workloads.ANSWER}
    if (call := await workloads.next_call(last["content"], workloads.MODEL_DELAY)) is not None:
        function = {"name": call.name, "arguments": call.arguments}
        message |= {
            "content": None,
            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
        }
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": "stop" if message["content"] else "tool_calls",
    }
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    about = {"id": "c", "object": "chat.completion", "created": 0, "model": "counting"}
    return json.dumps(about | {"choices": [choice], "usage": usage}).encode()


async def connection(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await answer(
                await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            )
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n")
            writer.write(b"content-length: %d\r\n\r\n%s" % (len(body), body))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main():
    server = await asyncio.start_server(connection, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
