"""The host's signing key. Its file also holds the successions that lead to it, so one write rotates both."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dermedge.errors import StoreError
from dermedge.files import locked, write_atomically
from dermedge.fleet import signing
from dermedge.fleet.messages import Succession
from dermedge_host.errors import FleetError

FILE = "signing-key.pem"


class Keyring(NamedTuple):
    key: Ed25519PrivateKey
    successions: list[bytes]

    @property
    def public(self) -> str:
        return signing.public_hex(self.key)

    def sign(self, message: msgspec.Struct) -> bytes:
        return signing.sign(message, self.key, self.successions)


def load(folder: Path, may_create: bool) -> Keyring:
    path = folder / FILE
    if not path.exists():
        if not may_create:
            raise StoreError(f"{path} is missing, and devices trust no other key: restore it from a backup")
        with locked(folder / "key.lock"):
            if not path.exists():
                write_atomically(path, signing.new_key(), mode=0o600)
    text = path.read_bytes()
    try:
        return Keyring(signing.load_key(text), [line for line in text.splitlines() if line.startswith(b"{")])
    except ValueError as error:
        raise StoreError(f"{path} is {error}") from None


def catch_up(folder: Path, later: Path) -> None:
    """Take the key in `later` if this one has handed over to it, since devices then trust no other."""
    own, other = (load(source, may_create=False) for source in (folder, later))
    if signing.latest_key(other.sign(Succession(other.public)), own.public) == other.public:
        write_atomically(folder / FILE, (later / FILE).read_bytes(), mode=0o600)


def rotate(folder: Path) -> None:
    with locked(folder / "key.lock"):
        old, pem = load(folder, may_create=False), signing.new_key()
        if len(old.successions) >= signing.MAX_SUCCESSIONS:
            raise FleetError(f"the key has been rotated {signing.MAX_SUCCESSIONS} times, the most that devices follow")
        link = signing.sign(Succession(signing.public_hex(signing.load_key(pem))), old.key)
        write_atomically(folder / FILE, b"\n".join([*old.successions, link, pem]), mode=0o600)
