"""What both command lines share: errors as one line, logging, JSON output and stopping on a signal."""

import argparse
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NoReturn

from dermedge.errors import DermedgeError

Args = argparse.Namespace
Command = Callable[..., Callable[..., object]]  # adds a subcommand, and returns its `add_argument`


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slow to import

        print(parser.prog, version("dermedge"))
        parser.exit()


def execute(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> NoReturn:
    """Run the chosen subcommand's `work(args)`, which returns the exit status or None."""
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    args = parser.parse_args(argv)
    stamp = "%(asctime)s " if args.command in ("run", "serve") and "JOURNAL_STREAM" not in os.environ else ""
    logging.basicConfig(format=f"{stamp}%(message)s")
    for name in ("dermedge", "dermedge_host"):
        logging.getLogger(name).setLevel(logging.INFO)
    try:
        status = args.work(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (DermedgeError, OSError) as error:
        sys.exit(f"{parser.prog}: error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(status or 0)


def print_json(value: object) -> None:
    print(json.dumps(value))


def stop_on_signal() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # From a thread of its own: the handler may interrupt the main thread while it holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
