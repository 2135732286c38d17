"""Whose data is being erased."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DataOwner:
    """A tenant, one user of a tenant, or a user who has no tenant. See `Runtime.erase`.

    Attributes:
        tenant_id: The tenant, or None for a user who has no tenant.
        user_id: The user, or None for everything that belongs to the tenant.
    """

    tenant_id: str | None
    user_id: str | None

    @property
    def ids(self) -> tuple[str | None, ...]:
        """The tenant's id, and the user's if there is one. Pass them to `store_key` as a prefix."""
        return (self.tenant_id,) if self.user_id is None else (self.tenant_id, self.user_id)

    def owns(self, tenant_id: str | None, user_id: str | None) -> bool:
        """Return whether data that was stored for these ids is to be erased.

        Args:
            tenant_id: The tenant that the data was stored for, or None.
            user_id: The user that the data was stored for, or None.
        """
        return tenant_id == self.tenant_id and self.user_id in (None, user_id)
