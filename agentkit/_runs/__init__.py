"""Contexts, scopes, delegation and the life of a run."""
