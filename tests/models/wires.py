"""Each wire format as its server speaks it.

A call is `(id, name, arguments)`. `answer` gives a reply that is streamed if the request was.
"""

import json

from agentkit import ChatMessage, ModelRequest
from agentkit_models import AnthropicMessages, OpenAICompatible, OpenAIResponses
from tests.models.server import Stream

ASK = ModelRequest(messages=[ChatMessage("user", "hello")])
DONE = b"data: [DONE]\n\n"
THOUGHT = "the user wants a sum"


def pieces(text):
    return [text[at : at + 4] for at in range(0, len(text), 4)] if isinstance(text, str) else [text]


async def ask(model, request=ASK, *, streamed=False):
    """The response, having checked that what was streamed is its text."""
    if not streamed:
        return await model.complete(request)
    heard = []
    response = await model.stream(request, heard.append)
    assert "".join(heard) == response.text
    return response


async def run(agent, streamed, **options):
    if not streamed:
        return await agent.run("go", **options)
    async with agent.stream("go", **options) as events:
        return [event async for event in events][-1].result


class Wire:
    def send(self, whole):
        return lambda request: Stream(self.events(whole)) if request.body.get("stream") else whole

    def answer(self, text="", calls=(), **options):
        return self.send(self.whole(text, calls, **options))

    def ending(self, reason, text="", calls=()):
        """A reply that the provider ends early, with its own word for why."""
        return self.send(self.whole(text, calls) | self.ended(reason, text, calls))


class Chat(Wire):
    model = OpenAICompatible
    path = "/v1/chat/completions"
    limit = "max_tokens"

    def whole(self, text="", calls=(), *, usage=True, cut=False, thought=False):
        message = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": name, "arguments": arguments}}
                | ({} if id is None else {"id": id})
                for id, name, arguments in calls
            ]
        if thought:
            message["reasoning_content"] = THOUGHT
        counts = {
            "prompt_tokens": 100,
            "completion_tokens": 20,
            "total_tokens": 120,
            "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 10},
            "completion_tokens_details": {"reasoning_tokens": 5},
        }
        finish = "length" if cut else "tool_calls" if calls else "stop"
        return {
            "id": "r1",
            "object": "chat.completion",
            "created": 1,
            "model": "m-1",
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": counts if usage else None,
        }

    def ended(self, reason, text, calls):
        return {"choices": [self.whole(text, calls)["choices"][0] | {"finish_reason": reason}]}

    def chunk(self, delta=None, finish=None):
        choice = {"index": 0, "delta": delta or {}, "finish_reason": finish}
        head = {"id": "r1", "object": "chat.completion.chunk", "created": 1, "model": "m-1"}
        return {**head, "choices": [choice]}

    def events(self, whole):
        choice = whole["choices"][0]
        message = choice["message"]
        deltas = [{"role": "assistant"}]
        for key in ("reasoning_content", "content"):
            deltas += [{key: piece} for piece in pieces(message.get(key, ""))]
        for index, call in enumerate(message.get("tool_calls", ())):
            first = {**call, "index": index, "function": {"name": call["function"]["name"]}}
            deltas.append({"tool_calls": [first]})
            for piece in pieces(call["function"]["arguments"]):
                deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        usage = {**self.chunk(), "choices": [], "usage": whole["usage"]}
        return [*map(self.chunk, deltas), self.chunk(finish=choice["finish_reason"]), usage, DONE]

    def error(self, kind, words):
        return {"error": {"message": words, "type": kind, "param": None, "code": None}}

    def calls_in(self, body):
        calls = [call for message in body["messages"] for call in message.get("tool_calls", ())]
        return [(call["id"], json.loads(call["function"]["arguments"])) for call in calls]

    def results_in(self, body):
        return [(m["tool_call_id"], m["content"]) for m in body["messages"] if m["role"] == "tool"]


class Responses(Wire):
    model = OpenAIResponses
    path = "/v1/responses"
    limit = "max_output_tokens"

    def whole(self, text="", calls=(), *, usage=True, cut=False, thought=False):
        output = []
        if thought:
            reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "status": None}
            output.append({**reasoning, "encrypted_content": THOUGHT})
        if text != "":
            parts = text and [{"type": "output_text", "text": text, "annotations": []}]
            message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
            output.append({**message, "content": parts})
        for id, name, arguments in calls:
            call = {"type": "function_call", "id": "fc_1", "name": name, "arguments": arguments}
            output.append(call | ({} if id is None else {"call_id": id}))
        counts = {
            "input_tokens": 100,
            "output_tokens": 20,
            "total_tokens": 120,
            "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 10},
            "output_tokens_details": {"reasoning_tokens": 5},
        }
        return {
            "id": "r1",
            "object": "response",
            "created_at": 1,
            "model": "m-1",
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": output,
            "usage": counts if usage else None,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    def ended(self, reason, text, calls):
        return {"status": "incomplete", "incomplete_details": {"reason": reason}}

    def events(self, whole):
        begun = {**whole, "status": "in_progress", "output": [], "usage": None}
        events = [{"type": "response.created", "response": begun}]
        for index, item in enumerate(whole["output"]):
            where = {"output_index": index, "item_id": item["id"], "content_index": 0}
            for part in item.get("content") or ():
                delta = {"type": "response.output_text.delta", "logprobs": [], **where}
                events += [{**delta, "delta": piece} for piece in pieces(part["text"])]
            done = {"type": "response.output_item.done", "output_index": index, "item": item}
            events.append(done)
        events.append({"type": f"response.{whole['status']}", "response": whole})
        return [{**event, "sequence_number": n} for n, event in enumerate(events)]

    def error(self, kind, words):
        return {"error": {"message": words, "code": kind}}

    def calls_in(self, body):
        calls = [item for item in body["input"] if item["type"] == "function_call"]
        return [(call["call_id"], json.loads(call["arguments"])) for call in calls]

    def results_in(self, body):
        results = [item for item in body["input"] if item["type"] == "function_call_output"]
        return [(result["call_id"], result["output"]) for result in results]


class Messages(Wire):
    model = AnthropicMessages
    path = "/v1/messages"
    limit = "max_tokens"

    def whole(self, text="", calls=(), *, usage=True, cut=False, thought=False):
        content = []
        if thought:
            content.append({"type": "thinking", "thinking": THOUGHT, "signature": "c2lnbmVk"})
        if text:
            content.append({"type": "text", "text": text})
        for id, name, arguments in calls:
            if isinstance(arguments, str) and arguments:  # the server closes what was cut off
                arguments = json.loads(arguments + '"}' if cut else arguments)
            use = {"type": "tool_use", "name": name, "input": arguments}
            content.append(use | ({} if id is None else {"id": id}))
        counts = {
            "input_tokens": 30,
            "cache_read_input_tokens": 60,
            "cache_creation_input_tokens": 10,
            "output_tokens": 20,
            "output_tokens_details": {"thinking_tokens": 5},
        }
        return {
            "id": "r1",
            "type": "message",
            "role": "assistant",
            "model": "m-1",
            "content": None if text is None and not content else content,
            "stop_reason": "max_tokens" if cut else "tool_use" if calls else "end_turn",
            "usage": counts if usage else None,
        }

    def ended(self, reason, text, calls):
        return {"stop_reason": reason}

    def events(self, whole):
        usage = whole["usage"]
        early = usage and {**usage, "output_tokens": 1}
        begun = {**whole, "content": [], "stop_reason": None, "stop_details": None, "usage": early}
        events = [{"type": "message_start", "message": begun}]
        for index, block in enumerate(whole["content"] or ()):
            empty, deltas = dict(block), []
            for key in ("text", "thinking", "signature"):
                if key in block:
                    empty[key] = ""
                    deltas += [{"type": f"{key}_delta", key: p} for p in pieces(block[key])]
            if block.get("input"):
                empty["input"], text = {}, json.dumps(block["input"])
                text = text[:-2] if whole["stop_reason"] == "max_tokens" else text
                deltas += [{"type": "input_json_delta", "partial_json": p} for p in pieces(text)]
            events.append({"type": "content_block_start", "index": index, "content_block": empty})
            events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            events.append({"type": "content_block_stop", "index": index})
        late = usage and {"input_tokens": None, "output_tokens": 20}
        end = {"type": "message_delta", "delta": {k: v for k, v in whole.items() if "stop_" in k}}
        return [*events, {**end, "usage": late}, {"type": "message_stop"}]

    def error(self, kind, words):
        return {"type": "error", "error": {"type": kind, "message": words}}

    def calls_in(self, body):
        return [(block["id"], block["input"]) for block in self._blocks(body, "tool_use")]

    def results_in(self, body):
        return [(b["tool_use_id"], b.get("content", "")) for b in self._blocks(body, "tool_result")]

    def _blocks(self, body, kind):
        return [b for turn in body["messages"] for b in turn["content"] if b["type"] == kind]


CHAT, RESPONSES, MESSAGES = Chat(), Responses(), Messages()
WIRES = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
