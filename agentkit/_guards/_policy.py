"""Policies, which limit the tools and the domains that a run may use."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from agentkit._guards._hosts import host_of, hosts_in, is_in_domains
from agentkit._values._durations import in_seconds
from agentkit._values._errors import PolicyDenied, UsageError
from agentkit._values._names import former_name
from agentkit._values._task import string_tuple
from agentkit._values._trust import TRUST_RANK, Trust


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """Limits on the tool calls of a run, and of everything that it delegates.

    When several policies apply to a call, all of them must allow it. A tool's name may be a
    shell-style pattern, such as `"delete_*"`. A domain includes its subdomains.

    Args:
        forbidden_tools: Tools that may not be called.
        allowed_tools: The only tools that may be called. None allows all.
        approval_tools: Tools that need approval, even if they were not defined that way.
        forbidden_domains: Domains that may not appear in a call's arguments.
        allowed_domains: The only domains that may appear in a call's arguments. None allows all.
        min_trust: A run whose trust has fallen below this level may not call any tool.
        approval_timeout: The seconds after which an unanswered approval or escalation counts as
            rejected. None means that it waits for ever.

    Raises:
        UsageError: `min_trust` is not a trust level, or a single string was given where a
            collection of strings is expected.
    """

    forbidden_tools: Iterable[str] = ()
    allowed_tools: Iterable[str] | None = None
    approval_tools: Iterable[str] = ()
    forbidden_domains: Iterable[str] = ()
    allowed_domains: Iterable[str] | None = None
    min_trust: Trust = "untrusted"
    approval_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.min_trust not in TRUST_RANK:
            raise UsageError(
                f"min_trust must be one of {', '.join(TRUST_RANK)}, but got {self.min_trust!r}."
            )
        object.__setattr__(self, "approval_timeout", in_seconds(self.approval_timeout))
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
        """Check that this policy allows a tool call. Whether it needs approval is not checked.

        Args:
            tool: The tool's name.
            arguments: The call's arguments, as JSON data. They are searched for host names.
            trust: The trust of the run that makes the call.

        Raises:
            PolicyDenied: The policy does not allow the call.
        """
        if matches(tool, self.forbidden_tools):
            raise PolicyDenied(f"Policy forbids the tool {tool!r}.")
        if self.allowed_tools is not None and not matches(tool, self.allowed_tools):
            raise PolicyDenied(f"The tool {tool!r} is not among those that policy allows.")
        if TRUST_RANK[trust] < TRUST_RANK[self.min_trust]:
            raise PolicyDenied(
                f"Tool {tool!r} was refused: the run is {trust}, and policy needs {self.min_trust}."
            )
        if self.forbidden_domains or self.allowed_domains is not None:
            for host, certain in hosts_in(arguments):
                self._check_host(host, certain=certain)

    def check_url(self, url: str) -> None:
        """Check that this policy allows a URL's host.

        Args:
            url: A URL or a bare host name.

        Raises:
            PolicyDenied: The policy does not allow the host.
        """
        self._check_host(host_of(url), certain=True)

    def _check_host(self, host: str, *, certain: bool) -> None:
        if is_in_domains(host, self.forbidden_domains):
            raise PolicyDenied(f"Policy forbids the domain {host!r}.")
        if (
            certain
            and self.allowed_domains is not None
            and not is_in_domains(host, self.allowed_domains)
        ):
            raise PolicyDenied(f"The domain {host!r} is not among those that policy allows.")


def matches(tool: str, patterns: Iterable[str]) -> bool:
    """Return whether a tool's name matches any of the shell-style patterns."""
    former = former_name(tool)
    return any(
        fnmatchcase(tool, pattern) or (former is not tool and fnmatchcase(former, pattern))
        for pattern in patterns
    )


def allows_tool(policy: Policy, tool: str) -> bool:
    """Return whether a policy allows any call of a tool."""
    is_listed = policy.allowed_tools is None or matches(tool, policy.allowed_tools)
    return is_listed and not matches(tool, policy.forbidden_tools)


def check_hosted_tools(policy: Policy) -> None:
    """Raise `PolicyDenied` if a policy has a rule that a provider's own tools would escape."""
    if (
        policy.allowed_tools is not None
        or policy.allowed_domains is not None
        or policy.forbidden_tools
        or policy.forbidden_domains
        or policy.approval_tools
        or policy.min_trust != "untrusted"
    ):
        raise PolicyDenied(
            "Hosted tools were refused, because the provider runs them and the run's policy "
            "restricts tools or domains. Use ordinary tools, or run without that policy."
        )
