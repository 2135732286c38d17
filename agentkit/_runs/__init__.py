"""The life of a run: its state, its scopes, the agents that work in it, and its manager."""
