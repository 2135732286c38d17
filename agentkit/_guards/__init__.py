"""The limits on a run: policies for what it may call, and budgets for what it may spend."""
