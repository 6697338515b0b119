"""The `dermedge-host` command. Each subcommand imports what it needs, so that only training loads torch."""

import argparse
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from dermedge.commands import Args, execute
from dermedge.errors import ConfigError
from dermedge_host.cli import enrolling, fleet, setup, training


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="dermedge-host", description="Train bundles and run a dermedge fleet.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(work: Callable[[Args], None], state: bool = False) -> Callable[..., object]:
        own = commands.add_parser(work.__name__, help=work.__doc__, description=work.__doc__)

        def guarded(args: Args) -> None:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that children and scratch files go too
            try:
                work(args)
            except ModuleNotFoundError as error:
                raise ConfigError(f'{error.name} is missing; install the host with pip install ".[host]"') from error

        own.set_defaults(work=guarded)
        if state:
            own.add_argument("--config", type=Path, metavar="FILE", help="the host's TOML settings")
            own.add_argument("--state", type=Path, metavar="DIR", help="default ~/.local/state/dermedge-host")
        return own.add_argument

    for area in (training, setup, enrolling, fleet):
        area.register(command)
    execute(parser, argv)
