"""The host's settings."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, field

from dermedge.fleet.config import BrokerConfig, TopicLevel
from dermedge.settings import Seconds, Section, default_state
from dermedge.web.config import WebConfig
from dermedge_host.fleet.aggregation import AggregationConfig


class ReleaseConfig(Section):
    canaries: Annotated[int, Meta(ge=0, le=100)] | list[TopicLevel] = 3  # how many, or which
    canary_seconds: Seconds = 120  # after this, canaries that have not reported are passed over
    automatic: bool = True  # else each candidate waits for `promote`
    restore_seconds: Seconds = 60  # how long a restored host listens for devices before it releases


class HostConfig(Section):
    state: Path = field(default_factory=lambda: default_state("dermedge-host"))
    round_seconds: Seconds = 10  # how long updates gather after the first, before a round
    port: Annotated[int, Meta(ge=0, le=65_535)] | None = None  # of the fleet page; unset: 8751, or any free one
    web: WebConfig = field(default_factory=WebConfig)
    aggregation: AggregationConfig = field(default_factory=AggregationConfig)
    releases: ReleaseConfig = field(default_factory=ReleaseConfig)
    fleet: BrokerConfig = field(default_factory=BrokerConfig)
