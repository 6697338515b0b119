"""The part of the daemon's HTTP API that installs a release from a file."""

import shutil
import tempfile
from typing import TYPE_CHECKING, Any

from flask import Blueprint, request

from dermedge.bundle.manifest import MAX_BUNDLE_BYTES, MAX_MANIFEST_BYTES
from dermedge.errors import ConfigError

if TYPE_CHECKING:
    from dermedge.fleet.client import FleetClient


def blueprint(fleet: "FleetClient | None") -> Blueprint:
    routes = Blueprint("releases", __name__)

    def client() -> "FleetClient":
        if not fleet:
            raise ConfigError("only a signed release is installed: give the daemon a [fleet] with the host's host_key")
        return fleet

    @routes.get("/v1/release")
    def installation() -> dict[str, Any]:
        return client().follower.installation()

    @routes.post("/v1/release")
    def install() -> tuple[dict[str, Any], int]:
        request.max_content_length = MAX_BUNDLE_BYTES + 2 * MAX_MANIFEST_BYTES
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(request.stream, file)
            client().follower.take_file(file)
        client().link.wake()
        return installation(), 202

    return routes
