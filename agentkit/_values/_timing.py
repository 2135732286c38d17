"""The time slots of a schedule."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from agentkit._values._durations import check_duration
from agentkit._values._errors import UsageError

_SEARCH_BACK = (60, 3600, 86_400, 32 * 86_400, 367 * 86_400)


class Timing(NamedTuple):
    """Either a cron expression in a time zone, or an interval. It is stored as a list."""

    cron: str | None
    timezone: str | None
    every: float | None

    def slot_after(self, moment: float, *, earlier_slot: float) -> float:
        """Return the first slot after a moment. An interval is counted from `earlier_slot`."""
        if self.every is None:
            return next(self._slots_after(moment), math.inf)
        return earlier_slot + (math.floor((moment - earlier_slot) / self.every) + 1) * self.every

    def latest_slot(self, moment: float, *, earlier_slot: float) -> float:
        """Return the last slot up to a moment, which is `earlier_slot` if none came after that."""
        if self.every is not None:
            return self.slot_after(moment, earlier_slot=earlier_slot) - self.every
        latest = earlier_slot
        for span in (*_SEARCH_BACK, math.inf):  # so that a long downtime needs no long search
            start = max(earlier_slot, moment - span)
            for slot in self._slots_after(start):
                if slot > moment:
                    break
                latest = slot
            if latest > earlier_slot or start == earlier_slot:
                break
        return latest

    def _slots_after(self, moment: float) -> Iterator[float]:
        from zoneinfo import ZoneInfo

        from cronsim import CronSim

        start = datetime.fromtimestamp(moment, ZoneInfo(self.timezone or "UTC"))
        # In the hour that is repeated in autumn, the first slot may be in its first pass.
        slots = (slot.timestamp() for slot in CronSim(self.cron or "", start))
        return (slot for slot in slots if slot > moment)


def check_timing(
    cron: str | None, timezone: str | None, every: float | timedelta | None, *, now: float
) -> Timing:
    """Return a schedule's timing, or raise `UsageError` if it is not valid."""
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    from cronsim import CronSimError

    if (cron is None) == (every is None):
        raise UsageError("A schedule needs either cron= or every=, and cannot have both.")
    if every is not None:
        if timezone is not None:
            raise UsageError("timezone= is for cron=. An interval is the same in every time zone.")
        return Timing(None, None, check_duration(every, "every", may_be_zero=False))
    if not isinstance(timezone, str | None):
        raise UsageError(f"timezone must be a name such as 'Europe/Oslo', but got {timezone!r}.")
    try:
        ZoneInfo("UTC" if timezone is None else timezone)
    except (OSError, ValueError, ZoneInfoNotFoundError):
        raise UsageError(
            f"The time zone {timezone!r} is unknown. Use a name such as 'Europe/Oslo'."
        ) from None
    timing = Timing(cron, timezone or "UTC", None)
    try:
        if not isinstance(cron, str):
            raise CronSimError("It is not a string")
        if timing.slot_after(now, earlier_slot=now) == math.inf:
            raise CronSimError("It matches no date")
    except CronSimError as error:
        raise UsageError(
            f"The cron expression {cron!r} is not valid. {error}. Its five fields are the minute, "
            "hour, day, month and weekday, as in '0 3 * * *'."
        ) from None
    return timing
