"""The password, the PIN, Prometheus's token and the page's certificate, in the state folder.

They are read at each use, so a change needs no restart.
"""

import hmac
import re
import secrets
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Literal

from werkzeug.security import check_password_hash, generate_password_hash

from dermedge.errors import ConfigError
from dermedge.files import write_secret

Secret = Literal["password", "pin"]

MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 10, 200
_METHOD = "scrypt:8192:8:10"  # 8 MB, and more passes instead: the usual 32 MB would be a fifth of the daemon's memory


class Credentials:
    def __init__(self, state: Path) -> None:
        self._folder = state / "access"
        self.certificate, self.key = self._folder / "page.crt", self._folder / "page.key"
        self.token = self._folder / "metrics-token"

    def hashed(self, secret: Secret) -> str | None:
        with suppress(FileNotFoundError):
            return (self._folder / f"{secret}.hash").read_text(encoding="ascii", errors="replace")
        return None

    def set(self, secret: Secret, text: str) -> None:
        if secret == "pin" and not re.fullmatch("[0-9]{4,12}", text):
            raise ConfigError("a PIN has 4 to 12 digits")
        if secret == "password" and not MIN_PASSWORD_LENGTH <= len(text) <= MAX_PASSWORD_LENGTH:
            raise ConfigError(f"a password has {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters")
        write_secret(self._folder / f"{secret}.hash", generate_password_hash(_normal(text), _METHOD).encode())

    def remove(self, secret: Secret) -> None:
        (self._folder / f"{secret}.hash").unlink(missing_ok=True)

    def accepts(self, secret: Secret, text: str) -> bool:
        return check_password_hash(self.hashed(secret) or "", _normal(text))

    def make_token(self) -> None:
        if not self.token.exists():
            write_secret(self.token, secrets.token_urlsafe().encode())

    def accepts_token(self, token: str) -> bool:
        known = self.token.read_bytes().strip() if self.token.exists() else b""
        return bool(known) and hmac.compare_digest(known, token.encode())


def _normal(text: str) -> str:
    """Keyboards differ in how they compose an accented letter."""
    return unicodedata.normalize("NFKC", text)
