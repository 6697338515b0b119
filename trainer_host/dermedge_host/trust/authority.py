"""The fleet's certificate authority, in the host's state folder, with a register of what it has issued.

A revocation is never undone: a device that is enrolled again gets a new certificate.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from dermedge import certificates
from dermedge.certificates import Identity
from dermedge.errors import ConfigError, StoreError
from dermedge.files import locked, write_secret

HOST_NAME, MONITOR_NAME = "dermedge-host", "dermedge-monitor"
AUTHORITY_DAYS, CERTIFICATE_DAYS = 30 * 365, 10 * 365


class Register(msgspec.Struct):
    address: str  # the broker's, as devices reach it
    port: int
    valid: dict[str, list[str]] = {}  # serial numbers in hexadecimal, by device
    revoked: dict[str, list[str]] = {}

    @property
    def broker(self) -> str:
        return f"mqtts://{f'[{self.address}]' if ':' in self.address else self.address}:{self.port}"

    @property
    def shut_out(self) -> list[str]:
        return sorted(self.revoked.keys() - self.valid.keys())


class Authority:
    def __init__(self, state: Path) -> None:
        self.folder = state / "authority"
        self._register = self.folder / "register.json"

    @property
    def exists(self) -> bool:
        return self._register.exists()

    def certificate(self, whose: str) -> Path:
        """That of `ca`, `broker`, `host` or `monitor`."""
        return self.folder / f"{whose}.crt"

    def key(self, whose: str) -> Path:
        return self.folder / f"{whose}.key"

    @property
    def register(self) -> Register:
        try:
            return msgspec.json.decode(self._register.read_bytes(), type=Register)
        except msgspec.DecodeError as error:
            raise StoreError(f"{self._register} is damaged ({error}); restore a backup") from error

    def set_up(self, address: str, port: int) -> None:
        """Make the authority unless it exists, and new certificates for the broker, the host and a monitor."""
        with locked(self.folder.with_suffix(".lock")):
            register = self.register if self.exists else Register(address, port)
            issuer = self._issuer() if self.exists else certificates.authority("dermedge fleet", AUTHORITY_DAYS)
            broker = certificates.server("broker", [address, "localhost", "127.0.0.1"], CERTIFICATE_DAYS, issuer)
            host, monitor = (certificates.client(name, CERTIFICATE_DAYS, issuer) for name in (HOST_NAME, MONITOR_NAME))
            for whose, identity in {"ca": issuer, "broker": broker, "host": host, "monitor": monitor}.items():
                write_secret(self.key(whose), identity.key_pem)
                write_secret(self.certificate(whose), identity.certificate_pem)
            register.address, register.port = address, port
            write_secret(self._register, msgspec.json.encode(register))

    def issue(self, device: str) -> Identity:
        """Earlier certificates of the device stay valid, until it is revoked."""
        with self._changing() as register:
            identity = certificates.client(device, CERTIFICATE_DAYS, self._issuer())
            register.valid.setdefault(device, []).append(f"{identity.certificate.serial_number:x}")
        return identity

    def revoke(self, device: str) -> None:
        with self._changing() as register:
            register.revoked.setdefault(device, []).extend(register.valid.pop(device, []))

    def catch_up(self, later: Register) -> None:
        with self._changing() as register:
            register.valid, register.revoked = later.valid, later.revoked

    def revocation_list(self) -> bytes:
        serials = [int(serial, 16) for own in self.register.revoked.values() for serial in own]
        return certificates.revocation_list(serials, self._issuer())

    @contextmanager
    def _changing(self) -> Iterator[Register]:
        with locked(self.folder.with_suffix(".lock")):
            yield (register := self.register)
            write_secret(self._register, msgspec.json.encode(register))

    def _issuer(self) -> Identity:
        certificate = certificates.read(self.certificate("ca"))
        if why := certificates.untimely(certificate, "the fleet's authority"):
            raise ConfigError(why)
        with suppress(ValueError, TypeError):
            if isinstance(key := load_pem_private_key(self.key("ca").read_bytes(), None), ec.EllipticCurvePrivateKey):
                return Identity(certificate, key)
        raise StoreError(f"{self.key('ca')} is damaged; restore a backup")
