"""What bounds a task: the observer, contracts and the sandbox."""
