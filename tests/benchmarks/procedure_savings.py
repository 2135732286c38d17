"""Measures the model calls that procedures save: `python -m tests.benchmarks.procedure_savings`.

Each workload has 500 refunds of three tool calls, for 25 users who use five wordings.
"""

import anyio

from tests.blackboard.test_faithful_procedures import MODES, calls_saved

FIELDS = ["status", "cents"]


async def main():
    print("procedures  scope ", *(f"{name:>7}" for name in FIELDS))
    for procedures, scope in MODES:
        shares = [await calls_saved(procedures, scope, field, 500) for field in FIELDS]
        print(f"{procedures!s:11} {scope:6}", *(f"{share:7.0%}" for share in shares))


if __name__ == "__main__":
    anyio.run(main)
