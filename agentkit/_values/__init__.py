"""The plain data types of the kernel: tasks, results, messages, usage, trust and errors."""
