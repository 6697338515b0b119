"""The page's routes, and its server. It has its own connection to the database, and only reads."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime

from flask import Flask, Response, jsonify, render_template, request
from prometheus_client import CONTENT_TYPE_LATEST

from dermedge import certificates
from dermedge.errors import ConfigError, DermedgeError
from dermedge.problems import Problems
from dermedge.web.credentials import Credentials
from dermedge.web.server import serving
from dermedge_host.config import HostConfig
from dermedge_host.fleet.state import HostState
from dermedge_host.page.metrics import exposition
from dermedge_host.page.overview import CHART_HEIGHT, CHART_WIDTH, Overview, Row, chart, paged
from dermedge_host.trust.authority import Authority

log = logging.getLogger(__name__)

DEFAULT_PORT = 8751
CHARTED_RELEASES = 60


@contextmanager
def fleet_page(config: HostConfig, link: Callable[[], str | None]) -> Iterator[int]:
    """Serve the page, and look for damage to the database. `link` says what is wrong with the broker, if anything."""
    problems, stop = Problems(), threading.Event()
    with closing(HostState(config.state)) as state, ExitStack() as stack:

        def serve(port: int) -> int:
            return stack.enter_context(serving(_app(config, state, link, problems), port, config.web, config.state))

        try:
            port = serve(DEFAULT_PORT if config.port is None else config.port)
        except ConfigError:
            if config.port is not None:
                raise
            port = serve(0)  # another host has the usual port
        log.info("the fleet page is at http://127.0.0.1:%d", port)
        threading.Thread(target=state.db.watch, args=[problems, stop], daemon=True).start()
        stack.callback(stop.set)
        yield port


def _expiries(config: HostConfig) -> dict[str, datetime]:
    authority = Authority(config.state)
    paths = {
        "host": config.fleet.cert_file,
        "broker": authority.certificate("broker") if authority.exists else None,
        "page": (config.web.cert_file or Credentials(config.state).certificate) if config.web.listen else None,
    }
    return {whose: certificates.read(path).not_valid_after_utc for whose, path in paths.items() if path}


def _releases(state: HostState) -> list[Row]:
    """Counted in SQL, since each release lists an update for every device."""
    keys = ("number", "made_at", "balanced_accuracy", "classes", "updates")
    sql = """SELECT number, made_at, balanced_accuracy, json_array_length(classes),
                (SELECT count(*) FROM json_each(updates)) FROM releases ORDER BY number DESC LIMIT ?"""
    return [dict(zip(keys, row, strict=True)) for row in state.db.query(sql, CHARTED_RELEASES)]


def _app(config: HostConfig, state: HostState, link: Callable[[], str | None], problems: Problems) -> Flask:
    app, expiries = Flask(__name__), _expiries(config)

    def overview() -> Overview:
        soon, release = certificates.now() + certificates.RENEW_WITHIN, state.release
        ending = [f"the {whose}'s certificate ends on {end:%Y-%m-%d}" for whose, end in expiries.items() if end < soon]
        return Overview(
            devices=state.devices(),
            releases=_releases(state),
            candidate=state.candidate(),
            release=release.number if release else None,
            paused=bool(state.db.get("held")),
            upcoming=bool(state.upcoming()),
            proposed=state.proposed(),
            objection=state.db.get("objection"),
            link=link(),
            problems=[*problems.current.values(), *ending],
        )

    @app.errorhandler(DermedgeError)
    def failed(error: DermedgeError) -> tuple[Response, int]:
        return jsonify(error=str(error)), 503

    @app.get("/")
    def page() -> str:
        views = (fleet := overview()).views()
        view = request.args["view"] if request.args.get("view") in views else "all"
        search = request.args.get("search", "")
        return render_template(
            "fleet.html",
            name=config.fleet.name,
            now=certificates.now(),
            fleet=fleet,
            views=views,
            view=view,
            search=search,
            page=paged(views[view], search, request.args.get("page", 1, int)),
            chart=chart(fleet.releases),
            width=CHART_WIDTH,
            height=CHART_HEIGHT,
        )

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(exposition(overview(), expiries), content_type=CONTENT_TYPE_LATEST)

    @app.get("/healthz")
    def health() -> tuple[Response, int]:
        ready = not link() and not problems.current
        return jsonify(ready=ready), 200 if ready else 503

    return app
