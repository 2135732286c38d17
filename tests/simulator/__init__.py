"""A deterministic simulator, which runs random trees of agents through random faults.

`scenario` turns a seed into plain data, and `simulation` plays it: `agents` builds the tree,
`cluster` hosts it in two processes, `faults` disturbs them, and `driver` acts as the operator.
`invariants` then compares the store and the result with the `ledger` of what really happened.

It uses only the public API and the store keys that the manual lists.
"""
