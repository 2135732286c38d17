"""The stores and the bus that need no server."""
