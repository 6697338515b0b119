"""The open examination, the preview and captures."""

from typing import TYPE_CHECKING, Annotated

from flask import Flask, Response, request
from msgspec import Meta

from dermedge.console.wire import Strict, body, json, query
from dermedge.device import Who
from dermedge.store.search import Filter
from dermedge.tables import cell

if TYPE_CHECKING:
    from dermedge.daemon import Daemon

WAIT_SECONDS = 10
SHOWN = 20  # of an examination's cases


class _Capture(Who):
    file: Annotated[str, Meta(max_length=1000)] | None = None


class _Waiting(Strict):
    after: int = 0


class _Labeller(Strict):
    labeller: str | None


def add_to(app: Flask, daemon: "Daemon") -> None:
    device = daemon.device

    def describe() -> Response:
        with device.db.transaction():
            revision, (number, patient, lesion) = device.changes.revision, device.examination.subject
            return json(
                {
                    "revision": revision,
                    "erasures": device.erasures,
                    "number": number,
                    "patient": patient,
                    "lesion": lesion,
                    "labeller": device.labeller,
                    "cases": device.search.find(Filter(SHOWN, examination=number)) if number else [],
                }
            )

    @app.get("/v1/examination")
    def examination() -> Response:
        device.changes.wait(query(_Waiting).after, WAIT_SECONDS)
        return describe()

    @app.put("/v1/examination")
    def name_subject() -> Response:
        device.name_subject(body(Who))
        return describe()

    @app.put("/v1/labeller")
    def name_labeller() -> Response:
        device.labeller = body(_Labeller).labeller
        return json({"labeller": device.labeller})

    @app.get("/v1/preview")
    def preview() -> Response:
        daemon.controls.wait_for_capture()  # which needs the processor more
        picture, hint = daemon.preview.frame()
        return Response(picture, mimetype="image/jpeg", headers={"X-Hint": hint})

    @app.post("/v1/cases")
    def capture() -> Response:
        who, image = query(_Capture), request.get_data()
        upload = image or who.file is not None
        return json(device.capture(image, who, who.file and cell(who.file)) if upload else daemon.capture(who), 201)
