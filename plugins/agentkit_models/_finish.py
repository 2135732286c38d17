"""Translate each provider's reason for ending a reply into the few that agents act on."""

from agentkit import ModelResponse

MALFORMED_CALL = "malformed"
"""The model wrote a tool call that the provider could not parse, so asking again may help."""

_PROVIDER_WORDS = {
    "stop": "stop end_turn stop_sequence eos eos_token end complete completed done finished",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
    "content_filter": (
        "content_filter refusal safety recitation blocklist prohibited_content spii "
        "image_safety image_prohibited_content image_recitation"
    ),
    "pause_turn": "pause_turn",
    "schema_enforcement_failed": "schema_enforcement_failed",
    MALFORMED_CALL: (
        "malformed_function_call unexpected_tool_call function_call_filter "
        "tool_use_failed output_parse_failed json_validate_failed"
    ),
}
_REASONS = {word: reason for reason, words in _PROVIDER_WORDS.items() for word in words.split()}
SUCCESSFUL = (None, "stop", "tool_calls")
REJECTED = ("content_filter", "schema_enforcement_failed", MALFORMED_CALL)


def finish_reason(word: str | None) -> str | None:
    """Translate a provider's word. One that is not known is returned as it is.

    Gemini adds its own reason after a colon, as in `content_filter: RECITATION`.
    """
    if not word:
        return None
    general, _, specific = (part.strip() for part in word.lower().partition(":"))
    if not specific:
        return _REASONS.get(general, word)
    failures = (_REASONS.get(part) for part in (specific, general))
    return next((reason for reason in failures if reason not in SUCCESSFUL), word)


def set_finish(response: ModelResponse, word: str | None, detail: str | None = None) -> None:
    """Record why `response` ended, and remove its tool calls if the provider rejected it.

    A rejected reply is returned and not raised, so that the kernel charges its usage.
    """
    reason = finish_reason(word)
    if reason in SUCCESSFUL and response.tool_calls:
        reason = "tool_calls"
    elif reason == "tool_calls":
        reason, detail = MALFORMED_CALL, "it announced a tool call but sent none"
    response.finish_reason = reason
    if reason in SUCCESSFUL:
        return
    if reason != "length":  # At the token limit, the calls before the last one are whole.
        response.tool_calls = ()
    if detail or word != reason:
        described = f"{word}: {detail}" if detail else word
        response.provider_data = {**(response.provider_data or {}), "finish_detail": described}
