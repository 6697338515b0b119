"""The device's settings."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, field

from dermedge.fleet.config import FleetConfig, PrivacyConfig
from dermedge.settings import Seconds, Section, default_state
from dermedge.web.config import WebConfig

DEFAULT_PORT = 8750
MAX_FRAME_SIDE = 4096

FrameSide = Annotated[int, Meta(ge=64, le=MAX_FRAME_SIDE)]


class LearningConfig(Section):
    strategy: Literal["default", "naive", "ewc", "agem", "replay", "cumulative"] = "default"
    memory: Annotated[int, Meta(ge=10, le=20_000)] = 2000
    delay_seconds: Seconds = 10
    pause_above_celsius: Annotated[float, Meta(ge=30, le=150)] = 75


class DiscoveryConfig(Section):
    pool_size: Annotated[int, Meta(ge=8, le=1000)] = 100
    unattended: bool = False


class StudyConfig(Section):
    blind: bool = False
    frozen: bool = False


class CameraConfig(Section):
    size: tuple[FrameSide, FrameSide] | None = None  # width and height
    burst: Annotated[int, Meta(ge=1, le=15)] = 5
    exposure: Literal["auto", "lock"] | Annotated[float, Meta(ge=0.1, le=100)] = "auto"  # milliseconds
    white_balance: Literal["auto", "lock"] | Annotated[int, Meta(ge=2000, le=10_000)] = "auto"  # kelvin
    timeout_seconds: Annotated[float, Meta(ge=0.5, le=60)] = 5


class HandpieceConfig(Section):
    port: Path | None = None
    baud: Annotated[int, Meta(ge=1200, le=4_000_000)] = 115_200
    light_percent: Annotated[int, Meta(ge=0, le=100)] = 100
    labels: dict[Annotated[str, Meta(pattern=r"^[1-9][0-9]?\Z")], Annotated[str, Meta(min_length=1)]] = field(
        default_factory=dict
    )
    label_seconds: Annotated[float, Meta(gt=0, le=900)] = 120
    pedal: Path | None = None
    snapshot_button: bool = True


class Config(Section):
    model: Path | None = None
    source: str | None = None
    state: Path = field(default_factory=lambda: default_state("dermedge"))
    port: Annotated[int, Meta(ge=1, le=65_535)] = DEFAULT_PORT
    threads: Annotated[int, Meta(ge=1, le=64)] = 1
    back_end: Literal["auto", "onnxruntime"] = "auto"
    int8: bool = True
    voting: Literal["soft", "majority"] = "soft"
    admit_camera: bool = False
    admit_modalities: list[str] = field(default_factory=list)
    aliases: dict[str, Annotated[str, Meta(min_length=1)]] = field(default_factory=dict)
    full_names: dict[str, Annotated[str, Meta(min_length=1)]] = field(default_factory=dict)
    web: WebConfig = field(default_factory=WebConfig)
    study: StudyConfig = field(default_factory=StudyConfig)
    camera: CameraConfig = field(default_factory=CameraConfig)
    handpiece: HandpieceConfig = field(default_factory=HandpieceConfig)
    learning: LearningConfig = field(default_factory=LearningConfig)
    discovery: DiscoveryConfig = field(default_factory=DiscoveryConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    fleet: FleetConfig | None = None
