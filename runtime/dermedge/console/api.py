"""The daemon's web application: the page, and the HTTP API that both it and the command line use."""

from typing import TYPE_CHECKING

import msgspec
from flask import Flask, Response
from werkzeug.exceptions import HTTPException

from dermedge import errors
from dermedge.console.routes import cases, device, examine, exchange, proposals
from dermedge.console.wire import json
from dermedge.fleet.routes import blueprint as release_routes
from dermedge.inference.images import MAX_FILE_BYTES

if TYPE_CHECKING:
    from dermedge.daemon import Daemon

_STATUS_CODES = {
    errors.UnknownCaseError: 404,
    errors.SourceError: 409,
    errors.NotReadyError: 503,
    errors.DiskFullError: 507,
    errors.StoreError: 500,
    errors.DermedgeError: 400,
}


def create_app(daemon: "Daemon") -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_FILE_BYTES
    for routes in (examine, cases, proposals, exchange, device):
        routes.add_to(app, daemon)
    app.register_blueprint(release_routes(daemon.fleet))

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.errorhandler(errors.DermedgeError)
    def expected(error: errors.DermedgeError) -> Response:
        return json(
            {"error": str(error)}, next(code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
        )

    @app.errorhandler(msgspec.DecodeError)
    @app.errorhandler(UnicodeDecodeError)
    @app.errorhandler(RecursionError)
    def malformed(error: Exception) -> Response:
        return json({"error": f"malformed request: {str(error).replace('- at `$.', 'for `')}"}, 400)

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> Response:
        return json({"error": error.description}, error.code or 500)

    return app
