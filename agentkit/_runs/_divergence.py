"""The messages that say how a replay differs from its journal."""

from agentkit._storage._records import Record
from agentkit._values._errors import ReplayDiverged
from agentkit._values._json import to_json

_LONGEST_ARGUMENTS = 300


def diverged(run_id: str, problem: str) -> ReplayDiverged:
    """Return the error of a blocked run. `problem` is a sentence that says what does not match."""
    return ReplayDiverged(
        f"Run {run_id!r} is blocked, because its code no longer matches its journal. {problem} "
        "Nothing is lost: roll back, or change the code to match, and resume the run. Put new "
        "calls behind ctx.patched(), give a renamed tool or plan aliases=, and wrap values that "
        "vary, such as times and random choices, in ctx.step()."
    )


def skipped_record(key: str, record: Record, instead: str) -> str:
    """Say which record a replay did not reach, and what it did instead."""
    return f"The journal has {_describe(key, record)} at {key}, but the replay {instead}."


def describe_call(tool: str, arguments: object) -> str:
    text = to_json(arguments).decode()
    return (
        f"{tool}({text if len(text) <= _LONGEST_ARGUMENTS else text[:_LONGEST_ARGUMENTS] + '...'})"
    )


def _describe(key: str, record: Record) -> str:
    if "tool" in record:
        return f"the call {describe_call(record['tool'], record['args'])}"
    if "item" in record:
        item = record["item"]
        subject = item["tool"] and describe_call(item["tool"], item["arguments"])
        return f"a question about {subject}" if subject else f"the question {item['reason']!r}"
    if "wait" in record:
        name = record["wait"]["name"]
        return f"a wait for the signal {name!r}" if name else "a sleep"
    if "child" in record:
        return f"a task for the agent {record.get('to')!r}"
    name = key.rpartition("/")[2].rpartition("#")[0]
    return "a model call" if name.partition(":")[0] == "model" else f"the record {name!r}"
