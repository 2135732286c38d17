"""Tools, and the chain that every tool call and model call passes."""
