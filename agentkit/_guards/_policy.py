"""What a run may do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from agentkit._guards._hosts import host_of, hosts_in, within
from agentkit._values._errors import PolicyDenied, UsageError
from agentkit._values._task import string_tuple
from agentkit._values._trust import TRUST_RANK, Trust


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """Limits on tool calls. Every policy above a call must allow it.

    Tool names may be shell-style patterns. A domain covers its subdomains.
    """

    forbidden_tools: Iterable[str] = ()
    allowed_tools: Iterable[str] | None = None
    approval_tools: Iterable[str] = ()
    """Tools that need approval even if they do not ask for it."""
    forbidden_domains: Iterable[str] = ()
    allowed_domains: Iterable[str] | None = None
    min_trust: Trust = "untrusted"
    """A run whose trust has fallen below this can call no tool."""
    approval_timeout: float | None = None
    """Seconds after which an unanswered approval or escalation counts as rejected."""

    def __post_init__(self) -> None:
        if self.min_trust not in TRUST_RANK:
            raise UsageError(
                f"min_trust is one of {', '.join(TRUST_RANK)}, not {self.min_trust!r}."
            )
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and field.name.endswith(("_tools", "_domains")):
                value = string_tuple(value, field.name)
                if field.name.endswith("_domains"):
                    value = [host_of(domain.lstrip("*.")) for domain in value]
                object.__setattr__(self, field.name, tuple(sorted(value)))

    def check_call(
        self, tool: str, arguments: Mapping[str, Any], *, trust: Trust = "trusted"
    ) -> None:
        """Raise `PolicyDenied` unless a run of this trust may make the call."""
        if matches(tool, self.forbidden_tools):
            raise PolicyDenied(f"Policy forbids the tool {tool!r}.")
        if self.allowed_tools is not None and not matches(tool, self.allowed_tools):
            raise PolicyDenied(f"The tool {tool!r} is not among those that policy allows.")
        if TRUST_RANK[trust] < TRUST_RANK[self.min_trust]:
            raise PolicyDenied(
                f"Tool {tool!r} was refused: the run is {trust}, and policy needs {self.min_trust}."
            )
        if self.forbidden_domains or self.allowed_domains is not None:
            for host, sure in hosts_in(arguments):
                self._check_host(host, sure=sure)

    def check_url(self, url: str) -> None:
        """Raise `PolicyDenied` unless the URL's host is allowed."""
        self._check_host(host_of(url), sure=True)

    def _check_host(self, host: str, *, sure: bool) -> None:
        if within(host, self.forbidden_domains):
            raise PolicyDenied(f"Policy forbids the domain {host!r}.")
        if sure and self.allowed_domains is not None and not within(host, self.allowed_domains):
            raise PolicyDenied(f"The domain {host!r} is not among those that policy allows.")


def matches(tool: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(tool, pattern) for pattern in patterns)
