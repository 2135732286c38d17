"""Contracts between an orchestrator and an agent, and the signed record of how they were kept."""

import hashlib
import hmac
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentkit import BaseAgent, Budget, CallRecord, Policy, PolicyDenied, Trust, UsageError
from agentkit.plugin import lowest_trust, to_data

Keys = str | bytes | Mapping[str, str | bytes]
"""A key for each party by name, or one secret from which they are all derived."""
_MIN_KEY_LENGTH = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Contract:
    """The terms on which an agent works for an orchestrator. They are checked before each call.

    Args:
        forbidden_domains: Domains that may not appear in the arguments of a tool call. A domain
            includes its subdomains.
        forbidden_tools: Tools that may not be called. A name may be a pattern such as `"delete_*"`.
        max_tokens: The most tokens that the agent may use on one task, in all of its turns.
        min_trust: The agent may call no tool, and give no answer, once its trust is below this.

    Raises:
        UsageError: A domain has a wildcard other than a leading `*.`, or a term has a bad value.
    """

    forbidden_domains: Iterable[str] = ()
    forbidden_tools: Iterable[str] = ()
    max_tokens: int | None = None
    min_trust: Trust = "untrusted"

    def __post_init__(self) -> None:
        domains = checked_domains(self.forbidden_domains, "forbidden_domains")
        object.__setattr__(self, "forbidden_domains", domains)
        policy = policy_of(self)
        budget_of(self)  # This raises if max_tokens has a bad value.
        object.__setattr__(self, "forbidden_domains", policy.forbidden_domains)
        object.__setattr__(self, "forbidden_tools", policy.forbidden_tools)


@dataclass(slots=True)
class AuditTrail:
    """The signed record of one turn: the contract, each tool call, and a seal.

    Get trails from `Orchestrator.audit`.

    Args:
        records: JSON data. Each record has a `body`, and a `mac` that covers the body and the
            record before it. The first and the last also have the `signatures` of both parties.
    """

    records: list[dict[str, Any]]

    def verify(self, keys: Keys) -> list[str]:
        """Check that the trail is whole, and that the agent kept its contract.

        Args:
            keys: The orchestrator's `signing_keys`.

        Returns:
            A sentence for each edit, removal, reordering or breach. It is empty if all is well.

        Raises:
            UsageError: `keys` lacks the key of a party to the contract.
        """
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
        terms, found = opening["terms"], []
        # Release 0.1 stored patterns that are now refused. They matched nothing.
        domains = [each for each in terms["forbidden_domains"] if each and "*" not in each]
        policy = Policy(forbidden_domains=domains, forbidden_tools=terms["forbidden_tools"])
        for call in calls:
            try:
                if call["status"] != "denied":
                    policy.check_call(call["tool"], call["arguments"])
            except PolicyDenied as error:
                found.append(f"A call broke the contract. {error}")
        if terms["max_tokens"] is not None and seal["tokens"] > terms["max_tokens"]:
            found.append(f"It took {seal['tokens']:,} tokens of {terms['max_tokens']:,} allowed.")
        trust, required = seal.get("trust", "trusted"), terms["min_trust"]
        if lowest_trust(trust, required) != required:
            found.append(f"The answer is {trust}, but the contract requires {required}.")
        return found


def policy_of(contract: Contract) -> Policy:
    return Policy(
        forbidden_domains=contract.forbidden_domains,
        forbidden_tools=contract.forbidden_tools,
        min_trust=contract.min_trust,
    )


def budget_of(contract: Contract) -> Budget | None:
    return None if contract.max_tokens is None else Budget(tokens=contract.max_tokens)


def checked_domains(domains: Iterable[str], option: str) -> Iterable[str]:
    """Return the domains, unless one is a pattern that would silently match nothing."""
    if isinstance(domains, str):
        return domains  # `Policy` explains this mistake.
    domains = tuple(domains)
    for domain in domains:
        name = domain.removeprefix("*.")
        if not name.strip(". ") or "*" in name:
            raise UsageError(
                f"{option} takes domain names, but got the pattern {domain!r}. List each domain, "
                "such as 'example.org', which also covers its subdomains."
            )
    return domains


def refusal_to_sign(
    contract: Contract, agent: BaseAgent[Any], capability: str | None
) -> PolicyDenied | None:
    """Return an error if the contract forbids a tool that the agent needs for this capability."""
    needed = (each.required_tools for each in agent.capabilities if each.name == capability)
    try:
        for tool in next(needed, ()):
            policy_of(contract).check_call(tool, {})
    except PolicyDenied as error:
        return PolicyDenied(f"Agent {agent.name!r} cannot sign its contract. {error}")
    return None


def open_trail(
    keys: Keys, contract: Contract, parties: Sequence[str], about: Mapping[str, Any]
) -> AuditTrail:
    """Return a trail that holds only the signed contract. The orchestrator is the first party."""
    trail = AuditTrail([])
    body = {"type": "contract", "parties": list(parties), "terms": to_data(contract), **about}
    _extend(trail, keys, parties, body)
    return trail


def seal_trail(
    trail: AuditTrail,
    keys: Keys,
    calls: Sequence[CallRecord],
    tokens: int,
    outcome: str,
    trust: Trust | None,
) -> None:
    """Add the calls of a turn and its seal. `trust` is that of its answer, if it had one."""
    parties = trail.records[0]["body"]["parties"]
    for call in calls:
        body = {name: getattr(call, name) for name in ("agent", "tool", "arguments", "status")}
        body |= {"type": "call", "output_sha256": hashlib.sha256(_bytes(call.output)).hexdigest()}
        _extend(trail, keys, parties, body)
    seal = {"type": "seal", "tokens": tokens, "outcome": outcome}
    _extend(trail, keys, parties, seal if trust is None else {**seal, "trust": trust})


def has_key(keys: Keys, party: str) -> bool:
    return not isinstance(keys, Mapping) or party in keys


def key_of(keys: Keys, party: str) -> bytes:
    if not has_key(keys, party):
        raise UsageError(
            f"signing_keys has no key for {party!r}, which is a party to a contract. Add one."
        )
    secret = keys[party] if isinstance(keys, Mapping) else keys
    if not isinstance(secret, str | bytes) or len(secret) < _MIN_KEY_LENGTH:
        raise UsageError(
            f"A contract needs signing_keys=, but the key for {party!r} is missing or too short. "
            f"Give a string or bytes of at least {_MIN_KEY_LENGTH} characters."
        )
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
