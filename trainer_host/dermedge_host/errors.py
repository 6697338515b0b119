"""Failures that only the host has."""

from dermedge.errors import DermedgeError


class DataError(DermedgeError):
    """A data set cannot be used as it is."""


class WeightsError(DermedgeError):
    """The pretrained weights cannot be loaded."""


class FleetError(DermedgeError):
    """The fleet is not in a state to do what was asked."""
