"""What several of the host's commands share."""

import logging
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from dermedge.commands import Args
from dermedge.errors import ConfigError
from dermedge.files import hand_over
from dermedge.fleet.config import TOPIC_LEVEL
from dermedge.settings import default_state, load
from dermedge_host.config import HostConfig

if TYPE_CHECKING:
    from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

DATA = "a folder with one subfolder a class, or a CSV with image and label columns"


def settings_file(args: Args) -> Path:
    """The one that was given, or else the one that `init` writes in the state folder."""
    return args.config or (args.state or default_state("dermedge-host")) / "host.toml"


def host_settings(args: Args) -> HostConfig:
    path = settings_file(args)
    overrides = {"state": args.state, "fleet.broker": vars(args).get("broker")}
    return load(HostConfig, path if args.config or path.exists() else None, overrides)


def make_room(path: Path, kind: str, start: bytes) -> None:
    """Before the long work. Only a file of the same kind may be replaced; it has `start` among its first bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        if not path.is_file():
            raise ConfigError(f"{path} is a folder or a device; name a file for the {kind}")
        with path.open("rb") as file:
            if (found := file.read(64)) and start not in found:
                raise ConfigError(f"{path} exists, and is no earlier {kind}; name another file")


def check_name(name: str) -> None:
    from dermedge_host.trust.authority import HOST_NAME, MONITOR_NAME

    if not re.fullmatch(TOPIC_LEVEL, name) or name in (HOST_NAME, MONITOR_NAME):
        rule = f"up to 64 letters, digits, '_', '.' and '-', starting with a letter or digit, other than {HOST_NAME}"
        rule += f" and {MONITOR_NAME}"
        raise ConfigError(f"{name!r} is no valid name: use {rule}")


def broker_folder(args: Args) -> Path:
    return settings_file(args).resolve().with_name("mosquitto")


@contextmanager
def host_state(args: Args, create: bool = False) -> "Iterator[tuple[HostConfig, HostState]]":
    from dermedge_host.fleet.state import HostState

    settings = host_settings(args)
    if not (settings.state / "host.sqlite").exists():
        if not create:
            raise ConfigError(f"{settings.state} holds no host; give its --state or --config")
        log.info("starting a new host, with a new key, in %s", settings.state)
    try:
        with closing(HostState(settings.state)) as state:
            yield settings, state
    finally:
        hand_over(settings.state, settings.state)
