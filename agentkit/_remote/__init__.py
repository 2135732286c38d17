"""Tasks that go to an agent over the bus, where each becomes a child run of its caller."""
