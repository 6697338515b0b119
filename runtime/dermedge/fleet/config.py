"""The settings for reaching a fleet, and for what may leave the device."""

import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from dermedge.settings import Seconds, Section

TOPIC_LEVEL = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"

TopicLevel = Annotated[str, Meta(pattern=rf"^{TOPIC_LEVEL}\Z")]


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

    def __post_init__(self) -> None:
        self.host_key = self.host_key.strip().lower()
        if not re.fullmatch("[0-9a-f]{64}", self.host_key):
            raise ValueError("`host_key` must be the 64 hexadecimal digits that `dermedge-host key` prints")


class PrivacyConfig(Section):
    group_size: Annotated[int, Meta(ge=2, le=1000)] = 5
    examination_gap_seconds: Seconds = 900
