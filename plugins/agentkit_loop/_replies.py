"""Decide whether a model's reply can be used, and what to do if it cannot."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from agentkit import DataError, ModelError, ModelResponse
from agentkit.plugin import from_json
from agentkit_loop._errors import AnswerCutOff
from agentkit_loop._output import json_text, without_thinking

# A model of the user's own may pass on its provider's word, so the common ones are known here.
_FINISHED = frozenset(
    {
        *("", "stop", "end_turn", "stop_sequence", "eos", "eos_token"),
        *("end", "complete", "completed", "done", "finished"),
        *("tool_calls", "tool_call", "tool_use", "function_call"),
    }
)
_MALFORMED = ("malformed", "malformed_function_call")
_CUT_OFF = {
    "length": "at the token limit. Raise max_tokens, or the budget that lowers it",
    "content_filter": "by the provider's content filter",
}
# The markup in which open models write a call, followed by what looks like the call itself.
_CALL_MARKUP = re.compile(
    r"<(?:\w+:)?(?:tool_calls?|function_calls?|tool_use)>(?:\s*[{\[<]|\s*$|\n?\w)"
    r"|<function=\w|\[TOOL_CALLS\]\s*[\w\[{]|<\|(?:python_tag|tool_call)"
    r"|<\uff5c(?:tool\u2581call|DSML)|<\|channel\|>\w+ to=functions\."
)
# Llama writes `[pay(cents=3)]`, and Gemma writes the same call in a `tool_code` fence.
_PYTHON_CALL = re.compile(
    r"\[(\w+)\(.*\)\]|```tool_code\s+(?:print\()?(?:\w+\.)?(\w+)\(.*", re.DOTALL
)
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_CALL_PROPERLY = "Call the tool through the tool-calling interface, or answer in plain words."


@dataclass(frozen=True, slots=True)
class Problem:
    """Why a reply can neither run tools nor be the answer."""

    action: Literal["continue", "ask_again", "fail"]
    reason: str
    advice: str = ""
    """What to tell the model when it is asked again."""


def find_problem(reply: ModelResponse, tools: Container[str], typed: bool) -> Problem | None:
    """Return what is wrong with `reply`, if anything. `tools` are the names that were offered."""
    finish = reply.finish_reason.lower() if reply.finish_reason else ""
    if finish in _FINISHED:
        return None if reply.tool_calls else _problem_in_text(reply.text, tools, typed)
    if reply.finish_reason == "length":
        return None  # Its whole calls may run. If it has none, `cut_off_error` reports it.
    detail = _provider_reason(reply)
    if finish == "pause_turn":
        return Problem("continue", "the provider paused the reply")
    if finish in _MALFORMED:
        advice = f"The provider could not parse your reply ({detail}). Try again."
        return Problem("ask_again", f"the provider could not parse the reply ({detail})", advice)
    return Problem("fail", f"the provider ended the reply with {detail!r}")


def cut_off_error(agent: str, reply: ModelResponse) -> ModelError | None:
    """Return the error for an answer that a token limit or a filter ended early, if it did."""
    if (how := _CUT_OFF.get(reply.finish_reason or "")) is None:
        return None
    return AnswerCutOff(
        f"The answer of agent {agent!r} was cut off {how}. "
        f"The provider's reason was {_provider_reason(reply)!r}."
    )


def _provider_reason(reply: ModelResponse) -> str:
    return str((reply.provider_data or {}).get("finish_detail") or reply.finish_reason)[:500]


def _problem_in_text(text: str, tools: Container[str], typed: bool) -> Problem | None:
    text = without_thinking(text, typed=typed).strip()
    if not text:
        advice = "Your reply was empty. Answer now, or call a tool."
        return Problem("ask_again", "the reply was empty", advice)
    if tools and _is_tool_call(text, tools, typed):
        reason = (
            "the model wrote a tool call as text, so the server may lack a tool parser for it "
            f"({text[:200]!r})"
        )
        advice = f"You wrote a tool call as text, so it did not run. {_CALL_PROPERLY}"
        return Problem("ask_again", reason, advice)
    return None


def _is_tool_call(text: str, tools: Container[str], typed: bool) -> bool:
    if call := _PYTHON_CALL.fullmatch(text):
        return (call[1] or call[2]) in tools
    if text.startswith(("{", "[", '"', "```")):
        try:
            value = from_json(json_text(text))
        except DataError:
            pass
        else:
            return not typed and _is_bare_call(value, tools)
    # Markup inside code is an example, and not an attempt to call anything.
    return bool(_CALL_MARKUP.search(text) and _CALL_MARKUP.search(_CODE.sub("", text)))


def _is_bare_call(value: object, tools: Container[str]) -> bool:
    """Llama and Qwen models write `{"name": ..., "arguments": ...}` with no markup around it."""
    call = value[0] if isinstance(value, list) and value else value
    if isinstance(call, dict) and call.get("type") == "function":  # as in Chat Completions
        call = call.get("function", call)
    return (
        isinstance(call, dict)
        and call.keys() - {"type", "id"} in ({"name", "arguments"}, {"name", "parameters"})
        and isinstance(call["name"], str)
        and call["name"] in tools
    )
