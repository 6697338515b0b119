"""The host's settings."""

from pathlib import Path

from msgspec import field

from dermedge.fleet.config import BrokerConfig
from dermedge.settings import Seconds, Section, default_state


class HostConfig(Section):
    state: Path = field(default_factory=lambda: default_state("dermedge-host"))
    round_seconds: Seconds = 10  # how long updates gather after the first, before a round
    fleet: BrokerConfig = field(default_factory=BrokerConfig)
