"""The settings for reaching a fleet, and for what may leave the device."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from dermedge.settings import Seconds, Section

TOPIC_LEVEL = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"

TopicLevel = Annotated[str, Meta(pattern=rf"^{TOPIC_LEVEL}\Z")]
WeightBits = Annotated[int, Meta(ge=2, le=8)]
WeightShare = Annotated[float, Meta(ge=0.05, le=1)]


class BrokerConfig(Section):
    """How to reach the fleet; the same on a device and on the host."""

    broker: str = "mqtt://127.0.0.1:1883"
    name: TopicLevel = "default"
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    username: str | None = None
    password_file: Path | None = None


class FleetConfig(BrokerConfig, kw_only=True):
    host_key: str
    device: TopicLevel | None = None
    signing_key_file: Path | None = None  # from `dermedge join`; without it, the device makes a key of its own
    publish_verdicts: bool = False  # they are health data
    weight_bits: WeightBits = 8
    weight_share: WeightShare = 1.0  # of the weights, drawn at random, that an update carries

    def __post_init__(self) -> None:
        self.host_key = self.host_key.strip().lower()
        if not re.fullmatch("[0-9a-f]{64}", self.host_key):
            raise ValueError("`host_key` must be the 64 hexadecimal digits that `dermedge-host key` prints")


class PrivacyConfig(Section):
    group_size: Annotated[int, Meta(ge=2, le=1000)] = 5
    examination_gap_seconds: Seconds = 900
    epsilon: Annotated[float, Meta(ge=0.1, le=20)] | None = None  # for the device's whole life
    delta: Annotated[float, Meta(ge=1e-12, le=1e-3)] = 1e-6
    private_updates: Annotated[int, Meta(ge=1, le=20)] = 3  # that share the budget
    private_cases: Annotated[int, Meta(ge=10)] = 1000  # labelled before the first

    def __post_init__(self) -> None:
        if self.epsilon and not find_spec("opendp"):
            raise ValueError("""`epsilon` needs the `privacy` extra: in dermedge's folder, pip install ".[privacy]\"""")
