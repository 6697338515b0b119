"""The set-up commands for a web page, which the device and the host share."""

import getpass
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from dermedge.commands import Args
from dermedge.errors import ConfigError
from dermedge.files import hand_over, write_secret
from dermedge.settings import edit
from dermedge.web.config import WebConfig, address

CERTIFICATE_DAYS = 825  # the most that an iPad accepts


def listen_arguments(add: Callable[..., object]) -> None:
    add("address", metavar="ADDRESS:PORT", help="such as 0.0.0.0:8443 for all of this machine's networks")
    about = "a name or address that browsers will use, for the certificate; may be repeated"
    add("--name", action="append", default=[], dest="names", metavar="NAME", help=about)


def ask(what: str) -> str:
    """Twice at a terminal, else from standard input: an argument would show in the list of processes."""
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    if (secret := getpass.getpass(f"New {what}: ")) != getpass.getpass("Again: "):
        raise ConfigError("the two differ")
    return secret


def open_to_network(args: Args, path: Path, config: WebConfig, state: Path) -> None:
    from dermedge import certificates
    from dermedge.web.credentials import Credentials

    try:
        host, port = address(args.address)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    machine = socket.gethostname()
    names = [*args.names, *([] if host in ("0.0.0.0", "::") else [host]), machine, f"{machine.partition('.')[0]}.local"]
    identity, credentials = certificates.server(names[0][:64], names, CERTIFICATE_DAYS), Credentials(state)
    password = ask("password")
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    credentials.set("password", password)
    credentials.make_token()
    if not config.cert_file:
        write_secret(credentials.key, identity.key_pem)
        write_secret(credentials.certificate, identity.certificate_pem)
    hand_over(state, state)
    edit(path, {"web.listen": args.address})
    certificate = config.cert_file or credentials.certificate
    print(f"after a restart with {path}: https://{f'[{names[0]}]' if ':' in names[0] else names[0]}:{port}")
    print(f"browsers should show the SHA-256 fingerprint {certificates.fingerprint(certificates.read(certificate))}")
    print(f"Prometheus needs {certificate} and {credentials.token}")
