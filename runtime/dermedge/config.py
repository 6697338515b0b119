"""The device's settings, from a TOML file. Every error names its key."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Meta, field

from dermedge.errors import ConfigError

DEFAULT_PORT = 8750
MAX_FRAME_SIDE = 4096
TOPIC_LEVEL = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"

TopicLevel = Annotated[str, Meta(pattern=rf"^{TOPIC_LEVEL}\Z")]
Seconds = Annotated[float, Meta(ge=0, le=86_400)]
FrameSide = Annotated[int, Meta(ge=64, le=MAX_FRAME_SIDE)]


class Section(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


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


class LearningConfig(Section):
    strategy: Literal["default", "naive", "ewc", "agem", "replay", "cumulative"] = "default"
    memory: Annotated[int, Meta(ge=10, le=20_000)] = 2000
    delay_seconds: Seconds = 10
    pause_above_celsius: Annotated[float, Meta(ge=30, le=150)] = 75


class DiscoveryConfig(Section):
    pool_size: Annotated[int, Meta(ge=8, le=1000)] = 100
    unattended: bool = False


class PrivacyConfig(Section):
    group_size: Annotated[int, Meta(ge=2, le=1000)] = 5
    examination_gap_seconds: Seconds = 900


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


def default_state(name: str) -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):  # from systemd
        return Path(given)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", name)


class Config(Section):
    model: Path | None = None
    source: str | None = None
    state: Path = field(default_factory=lambda: default_state("dermedge"))
    port: Annotated[int, Meta(ge=1, le=65_535)] = DEFAULT_PORT
    threads: Annotated[int, Meta(ge=1, le=64)] = 1
    back_end: Literal["auto", "onnxruntime"] = "auto"
    voting: Literal["soft", "majority"] = "soft"
    admit_camera: bool = False
    admit_modalities: list[str] = []
    aliases: dict[str, Annotated[str, Meta(min_length=1)]] = {}
    camera: CameraConfig = field(default_factory=CameraConfig)
    handpiece: HandpieceConfig = field(default_factory=HandpieceConfig)
    learning: LearningConfig = field(default_factory=LearningConfig)
    discovery: DiscoveryConfig = field(default_factory=DiscoveryConfig)
    privacy: PrivacyConfig = field(default_factory=PrivacyConfig)
    fleet: FleetConfig | None = None


Settings = TypeVar("Settings", bound=Section)


def load(kind: type[Settings], path: Path | None, overrides: Mapping[str, Any]) -> Settings:
    """Paths in the file are relative to it. `overrides` come from the command line, by dotted key; None is no value."""
    values: dict[str, Any] = {}
    if path:
        try:
            values = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from error
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConfigError(f"{path}: not valid TOML: {error}") from error
        if isinstance(source := values.get("source"), str) and source and ":" not in source:
            values["source"] = str(path.parent / Path(source).expanduser())
    given = {key: value for key, value in overrides.items() if value is not None}
    for key, value in given.items():
        *sections, name = key.split(".")
        table = values.setdefault(sections[0], {}) if sections else values
        if isinstance(table, dict):
            table[name] = str(value.absolute()) if isinstance(value, Path) else value

    def to_path(_: type, value: Any) -> Path:
        if not isinstance(value, str) or not value:
            raise TypeError("Expected a path in quotes")
        return (path.parent if path else Path()) / Path(value).expanduser()

    try:
        return msgspec.convert(values, kind, dec_hook=to_path)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        key = key.rstrip("`")
        problem = problem.replace("Object contains unknown field", "unknown key").replace(" | null", "")
        problem = problem.replace("Object missing required field", "missing key")
        problem = re.sub(r"Expected `str` matching regex .*", "not a valid name; see docs/configuration.md", problem)
        if problem.startswith("Invalid enum value"):
            problem = f"{problem.removeprefix('Invalid enum value ')} is none of {', '.join(_choices(kind, key))}"
        origin = "command line" if key in given else path
        raise ConfigError(": ".join(str(part) for part in (origin, key, problem) if part)) from error


def _choices(kind: Any, key: str) -> list[str]:
    for name in key.split("."):
        kind = get_type_hints(kind)[name]
    return [word for part in get_args(kind) for word in get_args(part) or [part] if isinstance(word, str)]
