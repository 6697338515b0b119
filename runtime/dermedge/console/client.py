"""Talking to a running daemon on this machine."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlencode

from dermedge.errors import DermedgeError


class DaemonError(DermedgeError):
    """The daemon cannot be reached, or refused a request."""


class Client:
    def __init__(self, port: int) -> None:
        self.port = port

    def status(self) -> Any:
        return self._call("GET", "status")

    def capture(self, image: bytes | None = None, **query: object) -> Any:
        """A new case, from an image file's bytes or else from the camera."""
        return self._call("POST", "cases", image, **query)

    def cases(self, **query: object) -> Any:
        return self._call("GET", "cases", **query)

    def label(self, number: int, label: str | None, **more: object) -> Any:
        return self._call("PUT", f"cases/{number}/label", json.dumps({"label": label, **more}).encode())

    def undo(self, number: int) -> Any:
        return self._call("POST", f"cases/{number}/undo")

    def pathology(self, results: bytes) -> Any:
        return self._call("POST", "pathology", results)

    def export(self, **query: object) -> AbstractContextManager[HTTPResponse]:
        """A tar archive, as it arrives."""
        return self._request("GET", "export", None, query)

    def erase(self, number: int) -> Any:
        return self._call("DELETE", f"cases/{number}")

    def proposals(self, refresh: bool = False) -> Any:
        return self._call("POST" if refresh else "GET", "proposals")

    def name(self, proposals: list[int], label: str, **more: object) -> Any:
        return self._call(
            "POST", "proposals/name", json.dumps({"proposals": proposals, "label": label, **more}).encode()
        )

    def dismiss(self, number: int) -> Any:
        return self._call("DELETE", f"proposals/{number}")

    def release(self, file: bytes | None = None) -> Any:
        """Hand over an exported release, or ask how its installation stands."""
        return self._call("GET" if file is None else "POST", "release", file)

    def learn(self) -> Any:
        """Learn from the labels so far, without the usual delay."""
        return self._call("POST", "learn")

    def _call(self, method: str, path: str, body: bytes | None = None, /, **query: object) -> Any:
        with self._request(method, path, body, query) as response, self._reaching():
            return json.load(response)

    @contextmanager
    def _request(self, method: str, path: str, body: bytes | None, query: dict[str, object]) -> Iterator[HTTPResponse]:
        given = urlencode({name: value for name, value in query.items() if value is not None}, errors="replace")
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            with self._reaching():
                connection.request(method, f"/v1/{path}?{given}", body)
                response = connection.getresponse()
                if response.status >= 400:
                    raise DaemonError(json.load(response)["error"])
            yield response

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, OverflowError, HTTPException, ValueError) as error:
            hint = "start it with `dermedge run`, or give its --port"
            raise DaemonError(f"no daemon answers on port {self.port} ({error}); {hint}") from error
