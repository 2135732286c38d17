"""What a run records, and the leases that say who may record it."""
