"""Heads and how they learn. Everything here takes values and returns values: no I/O."""
