"""Contracts between an orchestrator and an agent, and the signed record of how they were kept."""

import hashlib
import hmac
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentkit import Budget, CallRecord, Policy, PolicyDenied, Trust, UsageError
from agentkit.plugin import to_data

Keys = str | bytes | Mapping[str, str | bytes]
"""A key for each party by name, or one secret from which they are all derived."""
_MIN_KEY = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Contract:
    """The terms on which an agent takes a task. `max_tokens` covers all its turns on that task."""

    forbidden_domains: Iterable[str] = ()
    forbidden_tools: Iterable[str] = ()
    max_tokens: int | None = None
    min_trust: Trust = "untrusted"

    def __post_init__(self) -> None:
        policy = self._policy()
        self._budget()
        object.__setattr__(self, "forbidden_domains", policy.forbidden_domains)
        object.__setattr__(self, "forbidden_tools", policy.forbidden_tools)

    def _policy(self) -> Policy:
        return Policy(
            forbidden_domains=self.forbidden_domains,
            forbidden_tools=self.forbidden_tools,
            min_trust=self.min_trust,
        )

    def _budget(self) -> Budget | None:
        return None if self.max_tokens is None else Budget(tokens=self.max_tokens)


@dataclass(slots=True)
class AuditTrail:
    """A contract, each tool call made under it, and a seal, as JSON data.

    Each record has a `body`, and a `mac` of that and of the record before.
    """

    records: list[dict[str, Any]]

    def verify(self, keys: Keys) -> list[str]:
        """What is wrong: nothing, if the trail is whole and the contract was kept."""
        try:
            return self._forgeries(keys) or self._breaches()
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError):
            return ["The trail is empty, or its records are malformed."]

    def _forgeries(self, keys: Keys) -> list[str]:
        opening, last = self.records[0]["body"], self.records[-1]["body"]
        if opening["type"] != "contract":
            return ["The trail does not begin with a contract."]
        parties, previous = opening["parties"], ""
        key = key_of(keys, parties[0])
        for number, record in enumerate(self.records):
            if not hmac.compare_digest(record["mac"], _mac(key, [previous, record["body"]])):
                return [f"Record {number} was changed, or is not where it was written."]
            previous = record["mac"]
        if last["type"] != "seal":
            return ["The trail has no seal: it was cut short, or its turn has not ended."]
        return [
            f"The {record['body']['type']} is not signed by {party!r}."
            for record in (self.records[0], self.records[-1])
            for party in parties
            if not hmac.compare_digest(
                record["signatures"].get(party, ""), _signature(keys, party, record["mac"])
            )
        ]

    def _breaches(self) -> list[str]:
        opening, *calls, seal = (record["body"] for record in self.records)
        contract, found = Contract(**opening["terms"]), []
        policy = contract._policy()
        for call in calls:
            try:
                if call["status"] != "denied":
                    policy.check_call(call["tool"], call["arguments"])
            except PolicyDenied as error:
                found.append(f"A call broke the contract. {error}")
        if contract.max_tokens is not None and seal["tokens"] > contract.max_tokens:
            found.append(f"It took {seal['tokens']:,} tokens of {contract.max_tokens:,} allowed.")
        return found


def signed(
    keys: Keys, contract: Contract, parties: Sequence[str], about: Mapping[str, Any]
) -> AuditTrail:
    """A trail that holds only the contract. The orchestrator is the first party."""
    trail = AuditTrail([])
    body = {"type": "contract", "parties": list(parties), "terms": to_data(contract), **about}
    _extend(trail, keys, parties, body)
    return trail


def seal(
    trail: AuditTrail, keys: Keys, calls: Sequence[CallRecord], *, tokens: int, outcome: str
) -> None:
    parties = trail.records[0]["body"]["parties"]
    for call in calls:
        body = {name: getattr(call, name) for name in ("agent", "tool", "arguments", "status")}
        body |= {"type": "call", "output_sha256": hashlib.sha256(_bytes(call.output)).hexdigest()}
        _extend(trail, keys, parties, body)
    _extend(trail, keys, parties, {"type": "seal", "tokens": tokens, "outcome": outcome})


def key_of(keys: Keys, party: str) -> bytes:
    if isinstance(keys, Mapping) and party not in keys:
        raise UsageError(f"signing_keys has no key for {party!r}, a party to a contract.")
    secret = keys[party] if isinstance(keys, Mapping) else keys
    if not isinstance(secret, str | bytes) or len(secret) < _MIN_KEY:
        raise UsageError("A contract needs signing_keys=, of at least 16 bytes or characters each.")
    secret = secret.encode() if isinstance(secret, str) else secret
    return hmac.digest(secret, party.encode(), "sha256")


def _extend(trail: AuditTrail, keys: Keys, parties: Sequence[str], body: dict[str, Any]) -> None:
    previous = trail.records[-1]["mac"] if trail.records else ""
    mac = _mac(key_of(keys, parties[0]), [previous, body])
    record: dict[str, Any] = {"body": body, "mac": mac}
    if body["type"] != "call":
        record["signatures"] = {party: _signature(keys, party, mac) for party in parties}
    trail.records.append(record)


def _signature(keys: Keys, party: str, mac: str) -> str:
    return _mac(key_of(keys, party), {"signs": mac})


def _mac(key: bytes, data: object) -> str:
    return hmac.new(key, _bytes(data), "sha256").hexdigest()


def _bytes(data: object) -> bytes:
    return json.dumps(data, sort_keys=True, separators=(",", ":")).encode()
