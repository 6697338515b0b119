"""The daemon's HTTP API. It answers only requests made to a loopback name, and none from another site's page."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

import msgspec
from flask import Flask, Response, abort, request
from msgspec import Meta
from werkzeug.exceptions import HTTPException

from dermedge import errors
from dermedge.device import Who
from dermedge.fleet.link import is_loopback
from dermedge.inference.images import MAX_FILE_BYTES
from dermedge.tables import cell

if TYPE_CHECKING:
    from dermedge.daemon import Daemon

_STATUS_CODES = {
    errors.UnknownCaseError: 404,
    errors.SourceError: 409,
    errors.NotReadyError: 503,
    errors.StoreError: 500,
    errors.DermedgeError: 400,
}


class _Capture(Who):
    file: Annotated[str, Meta(max_length=1000)] | None = None


class _Label(msgspec.Struct, forbid_unknown_fields=True):
    label: str | None
    new_class: bool = False
    patient: str | None = None
    lesion: str | None = None


class _Listing(msgspec.Struct, forbid_unknown_fields=True):
    limit: Annotated[int, Meta(ge=1, le=1_000_000)] = 100
    before: Annotated[int, Meta(ge=1, le=2**62)] = 2**62
    only: Literal["unlabelled", "worth-labelling", "suspect"] | None = None


class _Naming(msgspec.Struct, forbid_unknown_fields=True):
    proposals: Annotated[list[int], Meta(min_length=1)]
    label: str
    new_class: bool = False
    left_out: list[int] = []


Query = TypeVar("Query")


def _query(kind: type[Query]) -> Query:
    return msgspec.convert(request.args.to_dict(), kind, strict=False)


def _body(kind: type[Query]) -> Query:
    request.max_content_length = 100_000
    return msgspec.json.decode(request.get_data(), type=kind)


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value) + b"\n", status, mimetype="application/json")


def create_app(daemon: "Daemon") -> Flask:
    app, device, reviewer = Flask(__name__, static_folder=None), daemon.device, daemon.reviewer
    app.config["MAX_CONTENT_LENGTH"] = MAX_FILE_BYTES

    @app.before_request
    def refuse_other_sites() -> None:
        own = request.host_url.rstrip("/")
        foreign = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        if foreign or request.headers.get("Origin", own) != own or not is_loopback(urlsplit(own).hostname or ""):
            abort(403, "requests from other sites are refused")

    @app.errorhandler(errors.DermedgeError)
    def expected(error: errors.DermedgeError) -> Response:
        return _json(
            {"error": str(error)}, next(code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
        )

    @app.errorhandler(msgspec.DecodeError)
    @app.errorhandler(UnicodeDecodeError)
    @app.errorhandler(RecursionError)
    def malformed(error: Exception) -> Response:
        return _json({"error": f"malformed request: {str(error).replace('- at `$.', 'for `')}"}, 400)

    @app.errorhandler(HTTPException)
    def refused(error: HTTPException) -> Response:
        return _json({"error": error.description}, error.code or 500)

    @app.get("/healthz")
    def health() -> Response:
        return _json({"ready": bool(device.model)}, 200 if device.model else 503)

    @app.get("/v1/status")
    def status() -> Response:
        return _json(daemon.status())

    @app.post("/v1/cases")
    def capture() -> Response:
        who, image = _query(_Capture), request.get_data()
        upload = image or who.file is not None
        return _json(device.capture(image, who, who.file and cell(who.file)) if upload else daemon.capture(who), 201)

    @app.get("/v1/cases")
    def cases() -> Response:
        listing = _query(_Listing)
        if listing.only == "worth-labelling":
            return _json(reviewer.worth_labelling(listing.limit))
        if listing.only == "suspect":
            return _json(reviewer.suspects(listing.limit))
        return _json(device.cases.newest(listing.limit, listing.before, unlabelled=bool(listing.only)))

    @app.get("/v1/cases/<int:number>")
    def case(number: int) -> Response:
        return _json(device.cases.get(number))

    @app.get("/v1/cases/<int:number>/image")
    def image(number: int) -> Response:
        headers = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
        return Response(device.cases.image(number), mimetype="application/octet-stream", headers=headers)

    @app.put("/v1/cases/<int:number>/label")
    def label(number: int) -> Response:
        body = _body(_Label)
        return _json(device.label(number, body.label, body.new_class, body.patient, body.lesion))

    @app.delete("/v1/cases/<int:number>")
    def erase(number: int) -> Response:
        device.erase(number)
        return _json({"erased": number})

    @app.get("/v1/proposals")
    def proposals() -> Response:
        return _json(reviewer.proposals.open())

    @app.post("/v1/proposals")
    def propose() -> Response:
        return _json(reviewer.propose())

    @app.post("/v1/proposals/name")
    def name() -> Response:
        body = _body(_Naming)
        return _json({"labelled": reviewer.accept(body.proposals, body.label, body.new_class, body.left_out)})

    @app.delete("/v1/proposals/<int:number>")
    def dismiss(number: int) -> Response:
        reviewer.dismiss(number)
        return _json({"dismissed": number})

    @app.post("/v1/learn")
    def learn() -> Response:
        daemon.learner.learn()
        return _json(daemon.status())

    return app
