"""The operations that an agent performs through its context, each of which is recorded."""
