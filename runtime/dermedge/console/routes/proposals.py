"""Naming, merging and dismissing proposals."""

from typing import TYPE_CHECKING, Annotated

import msgspec
from flask import Flask, Response
from msgspec import Meta

from dermedge.console.wire import Strict, body, json

if TYPE_CHECKING:
    from dermedge.daemon import Daemon


class _Naming(Strict):
    proposals: Annotated[list[int], Meta(min_length=1)]
    label: str
    new_class: bool = False
    left_out: list[int] = msgspec.field(default_factory=list)


def add_to(app: Flask, daemon: "Daemon") -> None:
    reviewer = daemon.reviewer

    @app.get("/v1/proposals")
    def proposals() -> Response:
        return json(reviewer.proposals.open())

    @app.post("/v1/proposals")
    def propose() -> Response:
        return json(reviewer.propose())

    @app.post("/v1/proposals/name")
    def name() -> Response:
        naming = body(_Naming)
        return json({"labelled": reviewer.accept(naming.proposals, naming.label, naming.new_class, naming.left_out)})

    @app.delete("/v1/proposals/<int:number>")
    def dismiss(number: int) -> Response:
        reviewer.dismiss(number)
        return json({"dismissed": number})
