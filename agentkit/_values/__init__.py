"""Plain data: tasks, results, messages, usage, trust, errors and JSON."""
