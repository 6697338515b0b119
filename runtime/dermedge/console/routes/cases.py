"""Finding, showing, labelling and erasing cases."""

from typing import TYPE_CHECKING

import msgspec
from flask import Flask, Response, abort

from dermedge import pictures
from dermedge.console.wire import Strict, body, json, query
from dermedge.inference import images
from dermedge.likeness import most_similar
from dermedge.store.case import Basis, Case
from dermedge.store.search import Filter

if TYPE_CHECKING:
    from dermedge.daemon import Daemon

SIMILAR = 4


class _Label(Strict):
    label: str | None
    new_class: bool = False
    patient: str | None = None
    lesion: str | None = None
    basis: Basis = "opinion"
    labeller: str | None = None


class _Description(Strict):
    patient: str | None = None
    lesion: str | None = None
    note: str | None = None


def add_to(app: Flask, daemon: "Daemon") -> None:
    device, rankings = daemon.device, daemon.reviewer.rankings

    def revealed(number: int) -> Case:
        if (case := device.cases.get(number)).hidden:
            abort(409, f"blind mode hides this until case {number} has a label")
        return case

    @app.get("/v1/cases")
    def cases() -> Response:
        wanted = query(Filter)
        if rank := {"worth-labelling": rankings.worth_labelling, "suspect": rankings.suspects}.get(wanted.only or ""):
            if wanted.search or wanted.label or wanted.examination:
                abort(400, f"the {wanted.only} list is a ranking, which cannot be searched or filtered")
            return json(rank(wanted.limit))
        return json(device.search.find(wanted, device.spellings(wanted.label) if wanted.label else ()))

    @app.get("/v1/cases/<int:number>")
    def case(number: int) -> Response:
        return json(device.cases.get(number))

    @app.patch("/v1/cases/<int:number>")
    def describe(number: int) -> Response:
        return json(device.describe(number, **msgspec.structs.asdict(body(_Description))))

    @app.delete("/v1/cases/<int:number>")
    def erase(number: int) -> Response:
        device.erase(number)
        return json({"erased": number})

    @app.put("/v1/cases/<int:number>/label")
    def label(number: int) -> Response:
        return json(device.label(number, **msgspec.structs.asdict(body(_Label))))

    @app.post("/v1/cases/<int:number>/undo")
    def undo(number: int) -> Response:
        return json(device.undo(number))

    @app.get("/v1/cases/<int:number>/history")
    def history(number: int) -> Response:
        return json(device.cases.history(number))

    @app.get("/v1/cases/<int:number>/image")
    def image(number: int) -> Response:
        return Response(device.cases.image(number), mimetype="application/octet-stream")

    @app.get("/v1/cases/<int:number>/picture")
    def picture(number: int) -> Response:
        whole = images.picture(device.cases.image(number), pictures.PREVIEW_SIDE)
        return Response(pictures.shrunk(whole, pictures.PICTURE_SIDE), mimetype="image/jpeg")

    @app.get("/v1/cases/<int:number>/thumbnail")
    def thumbnail(number: int) -> Response:
        return Response(device.thumbnail(number), mimetype="image/jpeg")

    @app.get("/v1/cases/<int:number>/heat-map")
    def heat_map(number: int) -> Response:
        guess, classifier = revealed(number).verdict["label"], device.require_model().classifier
        frame = images.decode(device.cases.image(number))
        heat = device.inference.submit(classifier.heat_map, frame, guess).result() if guess else None
        if heat is None:
            abort(404, "the serving model has no heat map for this case")
        return Response(pictures.jpeg(pictures.with_heat(frame, heat), pictures.PICTURE_SIDE), mimetype="image/jpeg")

    @app.get("/v1/cases/<int:number>/similar")
    def similar(number: int) -> Response:
        return json(most_similar(device, revealed(number).number, SIMILAR))

    @app.get("/v1/cases/<int:number>/lesion")
    def lesion(number: int) -> Response:
        own = device.cases.get(number)
        return json(device.search.lesion(own.patient, own.lesion) if own.lesion else [own])
