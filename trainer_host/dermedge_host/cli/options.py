"""What several of the host's commands share."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from dermedge.commands import Args
from dermedge.errors import ConfigError
from dermedge.settings import load
from dermedge_host.config import HostConfig

if TYPE_CHECKING:
    from dermedge_host.fleet.state import HostState

log = logging.getLogger(__name__)

DATA = "a folder with one subfolder a class, or a CSV with image and label columns"


@contextmanager
def host_state(args: Args, create: bool = False) -> "Iterator[tuple[HostConfig, HostState]]":
    from dermedge_host.fleet.state import HostState

    settings = load(HostConfig, args.config, {"state": args.state, "fleet.broker": vars(args).get("broker")})
    if not (settings.state / "host.sqlite").exists():
        if not create:
            raise ConfigError(f"{settings.state} holds no host; give its --state or --config")
        log.info("starting a new host, with a new key, in %s", settings.state)
    with closing(HostState(settings.state)) as state:
        yield settings, state
