"""Installing a release that was carried to the device as a file."""

import time
from pathlib import Path

from dermedge import config
from dermedge.commands import Args, Command, print_json
from dermedge.errors import BundleError
from dermedge.settings import load


def register(command: Command) -> None:
    command(install)("file", type=Path, metavar="FILE", help="from `dermedge-host export`")


def install(args: Args) -> None:
    """install a signed release from a file, and wait until it serves"""
    from dermedge.console.client import Client

    client = Client(load(config.Config, args.config, {"port": args.port}).port)
    state = client.release(args.file.read_bytes())
    while state["serving"] != state["announced"]:
        if state["problem"]:
            raise BundleError(state["problem"])
        time.sleep(0.2)
        state = client.release()
    print_json({"release": state["serving"]}) if args.json else print(f"serving release {state['serving']}")
