"""The one file that lets a device into a fleet: `dermedge-host enrol` writes it, and `dermedge join` installs it."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal

import msgspec

from dermedge.config import Config
from dermedge.errors import ConfigError
from dermedge.files import hand_over, write_atomically
from dermedge.fleet.config import FleetConfig, TopicLevel
from dermedge.fleet.link import Link, certified_name
from dermedge.fleet.signing import load_key
from dermedge.settings import edit

MAX_ENROLMENT_BYTES = 1_000_000

FileKey = Literal["ca_file", "cert_file", "key_file", "password_file", "signing_key_file"]

_FILES: dict[FileKey, tuple[str, int]] = {
    "ca_file": ("ca.crt", 0o644),
    "cert_file": ("device.crt", 0o644),
    "key_file": ("device.key", 0o600),
    "password_file": ("password", 0o600),
    "signing_key_file": ("signing-key.pem", 0o600),
}


class Enrolment(msgspec.Struct, kw_only=True):
    """JSON. `files` holds the text for each setting that names a file; a renewal leaves the signing key out."""

    dermedge_enrolment: Literal[1]
    device: TopicLevel
    fleet: TopicLevel
    broker: str
    host_key: str
    username: str | None = None
    files: dict[FileKey, str]

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    @staticmethod
    def read(path: Path) -> "Enrolment":
        with path.open("rb") as file:
            data = file.read(MAX_ENROLMENT_BYTES)
        try:
            return msgspec.convert(json.loads(data), Enrolment)  # json.loads takes what Windows has saved again
        except (ValueError, RecursionError, msgspec.ValidationError):  # the cause could quote a secret
            raise ConfigError(f"{path} is not a whole file from `dermedge-host enrol`") from None

    def check(self) -> None:
        """Refuse what the daemon would."""
        with tempfile.TemporaryDirectory() as scratch:
            try:
                config = FleetConfig(
                    broker=self.broker, host_key=self.host_key, username=self.username, **self._write(Path(scratch))
                )
                if "signing_key_file" in self.files:
                    load_key(self.files["signing_key_file"].encode())
                Link(config, [])
            except (ValueError, ConfigError) as error:
                raise ConfigError(f"the enrolment cannot be used: {error}") from None
            if (name := certified_name(config)) not in (None, self.device):
                raise ConfigError(f"the certificate is for {name}, and not for {self.device}")

    def install(self, path: Path, config: Config) -> None:
        """Into the settings at `path`. The files go in a new folder, so the old enrolment works until the switch."""
        kept = config.fleet and config.fleet.signing_key_file
        if "signing_key_file" not in self.files and kept:
            self.files["signing_key_file"] = kept.read_text(encoding="ascii")
        self.check()
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="enrolment-", dir=path.parent))
        folder.chmod(0o755)  # `dermedge doctor` reads the certificates as any user
        files = self._write(folder)
        hand_over(folder, config.state)
        plain = {"broker": self.broker, "name": self.fleet, "host_key": self.host_key, "device": self.device}
        values = {**plain, "username": self.username, **{str(key): files.get(key) for key in _FILES}}
        edit(path, {f"fleet.{key}": value for key, value in values.items()})
        same = config.fleet and (config.fleet.name, config.fleet.device) == (self.fleet, self.device)
        if same and kept and kept.parent.parent == path.parent and kept.parent.match("enrolment-*"):
            shutil.rmtree(kept.parent)

    def _write(self, folder: Path) -> dict[str, Any]:
        for key, text in self.files.items():
            name, mode = _FILES[key]
            write_atomically(folder / name, text.encode(), mode)
        return {key: folder / _FILES[key][0] for key in self.files}
