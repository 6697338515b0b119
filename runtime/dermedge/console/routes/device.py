"""What the device serves, learns and sends."""

from typing import TYPE_CHECKING

from flask import Flask, Response, abort

from dermedge import study
from dermedge.console.wire import json
from dermedge.fleet.update import Update
from dermedge.vocabulary import full_names

if TYPE_CHECKING:
    from dermedge.daemon import Daemon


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
        # In an order that no label or verdict changes, so that buttons stay where they are.
        known = sorted(device.class_names(), key=str.casefold)
        return json(
            [{"name": name, "full_name": full} for name, full in full_names(known, daemon.config.full_names).items()]
        )

    @app.get("/v1/agreement")
    def agreement() -> Response:
        return json(study.agreement(device.search.tallies()))

    @app.get("/v1/outbox")
    def outbox() -> Response:
        if not (payload := device.outbox.payload):
            return json(None)
        update = Update.decode(payload)
        sums = [{"label": label, "patients": n, "numbers": len(mean)} for label, (n, mean) in update.sums.items()]
        weights = [{"label": label, "numbers": len(row)} for label, row in update.weights.items()]
        return json({**vars(update), "sums": sums, "weights": weights, "bytes": len(payload)})

    @app.get("/v1/outbox/payload")
    def payload() -> Response:
        return Response(device.outbox.payload or abort(404, "nothing waits"), mimetype="application/vnd.msgpack")

    @app.post("/v1/learn")
    def learn() -> Response:
        daemon.learner.learn()
        return json(daemon.status())
