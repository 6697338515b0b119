"""Whole fleets on one machine: a real broker, a real host and real daemons."""
