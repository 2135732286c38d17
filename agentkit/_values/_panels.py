"""The tables with which a plugin shows an agent's inner state in the web console."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class PanelQuery:
    """What the console asks of a `Panel`.

    Attributes:
        tenant_id: The operator's tenant, or None if they may see everything.
        text: What they typed into the panel's box. It is empty if they typed nothing.
    """

    tenant_id: str | None = None
    text: str = ""


@dataclass(frozen=True, slots=True)
class Panel:
    """One table on an agent's page in the console. `Hooks.register_panels` supplies these.

    Args:
        title: The heading, which no other panel of the agent has.
        read: A sync or async function that takes a `PanelQuery`, and returns the rows. A row maps
            the names of columns to JSON data, which is shown as text. A string among the rows is
            shown as a sentence above the table. The column `run_id` links to a run, `status` is
            shown as a badge, and `at` is a time in seconds since the epoch.
        empty: What to say if there are no rows.
        input_label: If this is given, the panel has a box for text, with this label.
        needs_input: The panel is read once for each text that is submitted. Otherwise it is read
            again every few seconds.
        is_tenant_safe: It shows nothing of any tenant other than `PanelQuery.tenant_id`. An
            operator who has a tenant gets only such panels.
    """

    title: str
    read: Callable[
        [PanelQuery],
        Iterable[Mapping[str, object] | str] | Awaitable[Iterable[Mapping[str, object] | str]],
    ]
    _: KW_ONLY
    empty: str = "There is nothing to show."
    input_label: str | None = None
    needs_input: bool = False
    is_tenant_safe: bool = False
