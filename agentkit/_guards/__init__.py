"""Policy and budget."""
