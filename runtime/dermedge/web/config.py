"""The settings for reaching a web page from other machines, and for locking it."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from dermedge.settings import Section


def address(text: str) -> tuple[str, int]:
    try:
        url = urlsplit(f"//{text}")
        if url.hostname and url.port and url.netloc == text and "@" not in text and url.hostname.encode("idna"):
            return url.hostname, url.port
    except ValueError:
        pass
    raise ValueError(f"expected ADDRESS:PORT, such as 0.0.0.0:8443, not {text!r}")


class WebConfig(Section):
    listen: str | None = None  # with TLS and a login, beside the plain port on loopback
    cert_file: Path | None = None
    key_file: Path | None = None
    lock_seconds: Annotated[float, Meta(ge=1, le=86_400)] = 300

    def __post_init__(self) -> None:
        if self.listen is not None:
            address(self.listen)
