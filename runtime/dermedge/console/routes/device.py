"""What the device serves, learns and sends."""

from typing import TYPE_CHECKING

from flask import Flask, Response, abort

from dermedge import names, study
from dermedge.console.wire import json
from dermedge.fleet.update import Update
from dermedge.vocabulary import full_names

if TYPE_CHECKING:
    from dermedge.daemon import Daemon


def _contents(update: Update, payload: bytes) -> dict[str, object]:
    """Every field, with the length of each array in its place."""
    sums = [{"label": label, "patients": n, "numbers": len(mean)} for label, (n, mean) in update.sums.items()]
    weights = [{"label": label, "numbers": len(row)} for label, row in update.weights.items()]
    return {**vars(update), "sums": sums, "weights": weights, "bytes": len(payload)}


def add_to(app: Flask, daemon: "Daemon") -> None:
    device = daemon.device

    @app.get("/healthz")
    def health() -> Response:
        return json({"ready": bool(device.model)}, 200 if device.model else 503)

    @app.get("/metrics")
    def metrics() -> Response:
        from dermedge.console.metrics import exposition  # few devices are ever scraped

        return exposition(daemon)

    @app.get("/v1/status")
    def status() -> Response:
        return json(daemon.status())

    @app.get("/v1/classes")
    def classes() -> Response:
        # Added classes come last, so that the buttons and keys of the others stay where they are.
        known = names.distinct([*device.require_model().bundle.head.classes, *sorted(device.class_names())])
        return json(
            [{"name": name, "full_name": full} for name, full in full_names(known, daemon.config.full_names).items()]
        )

    @app.get("/v1/agreement")
    def agreement() -> Response:
        return json(study.agreement(device.search.tallies()))

    def waiting() -> list[tuple[Update, bytes]]:
        payloads = device.outbox.payload, device.outbox.upcoming.payload
        return [(Update.decode(payload), payload) for payload in payloads if payload]

    @app.get("/v1/outbox")
    def outbox() -> Response:
        return json([_contents(*own) for own in waiting()])

    @app.get("/v1/outbox/<int:sequence>")
    def exact_bytes(sequence: int) -> Response:
        for update, payload in waiting():
            if update.sequence == sequence:
                return Response(payload, mimetype="application/vnd.msgpack")
        abort(404, f"update {sequence} is not waiting")

    @app.post("/v1/learn")
    def learn() -> Response:
        daemon.learner.learn()
        return json(daemon.status())
