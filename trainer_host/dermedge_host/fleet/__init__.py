"""The aggregator: its durable state, its decisions, and its side of the protocol."""
