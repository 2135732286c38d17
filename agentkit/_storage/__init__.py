"""Everything that the kernel keeps in the store: runs, journals, leases and keyed budgets."""
