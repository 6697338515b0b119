"""Who may have a request answered.

- Nothing is answered for another site's page, or under a name that is not this machine's.
- Over the network, everything needs a login, except /healthz, and /metrics with its token.
- With a PIN, a browser that has been idle needs it. A program on loopback does not: it already has the machine.
"""

import ipaddress
import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from urllib.parse import urlsplit

from flask import Blueprint, Flask, Response, g, jsonify, make_response, render_template, request
from werkzeug.wsgi import ClosingIterator

from dermedge.fleet.link import is_loopback
from dermedge.web.config import WebConfig
from dermedge.web.credentials import Credentials, Secret
from dermedge.web.sessions import Guesses, Session, Sessions

log = logging.getLogger(__name__)

HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_WORDS = {"password": "password", "pin": "PIN"}


def protect(app: Flask, config: WebConfig, state: Path, names: Sequence[str] = ()) -> None:
    """`names` are those in the certificate of `config.listen`."""
    guard = _Guard(config, Credentials(state), names)
    access = Blueprint("access", __name__, "static", "", "templates", url_prefix="/access")
    access.post("/enter")(guard.enter)
    access.post("/lock")(guard.lock)
    access.route("/idle", methods=["GET", "POST"])(guard.idle)
    app.register_blueprint(access)
    app.before_request_funcs.setdefault(None, []).insert(0, guard.admit)
    app.after_request(guard.finish)


class _Guard:
    def __init__(self, config: WebConfig, credentials: Credentials, names: Sequence[str]) -> None:
        self._idle, self._credentials, self._names = config.lock_seconds, credentials, names
        self._sessions, self._guesses = Sessions(), Guesses()
        self._guessing = threading.Lock()

    def admit(self) -> Response | None:
        if not self._is_from_this_site():
            return _refusal(403, "requests from other sites are refused")
        if request.endpoint in ("access.static", "access.enter") or self._is_monitoring():
            return None
        if needed := self._needed():
            if request.method == "GET" and "text/html" in request.headers.get("Accept", ""):
                return make_response(render_template("access.html", secret=needed), 401)
            return _refusal(401, "log in first" if needed == "password" else "the console is locked; enter its PIN")
        if (session := self._session()) and self._credentials.hashed("pin"):
            g.lockable = session
        if session and request.method not in ("GET", "HEAD", "OPTIONS"):
            session.locks_at = time.monotonic() + self._idle
        return None

    def finish(self, response: Response) -> Response:
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        if response.is_streamed and (session := g.get("lockable")):
            chunks = response.response
            response.response = ClosingIterator(
                takewhile(lambda _: time.monotonic() < session.locks_at, response.iter_encoded()),
                getattr(chunks, "close", None),
            )
        return response

    def enter(self) -> Response:
        """Take the password or the PIN, whichever is needed."""
        request.max_content_length = 4096
        if not (needed := self._needed()):
            return jsonify()
        typed = request.form.get("secret", "")
        guesser = f"{needed} {request.remote_addr if request.is_secure else 'loopback'}"
        with self._guessing:  # one hash at a time, and no guess slips in beside another
            if wait := math.ceil(self._guesses.wait(guesser, time.monotonic())):
                response = _refusal(429, f"Too many wrong tries. Wait {wait} seconds.")
                response.headers["Retry-After"] = str(wait)
                return response
            right = self._credentials.accepts(needed, typed)
            self._guesses.note(guesser, right, now := time.monotonic())
            if not right:
                log.warning("a wrong %s came from %s", _WORDS[needed], request.remote_addr)
                return _refusal(401, f"That is not the {_WORDS[needed]}.")
            response = jsonify()
            if request.is_secure and (session := self._session()):  # a PIN does not prolong a login
                session.locks_at = now + self._idle
            else:
                token = self._sessions.open(self._password(), now, self._idle)
                response.set_cookie(_cookie(), token, secure=request.is_secure, httponly=True, samesite="Lax")
            return response

    def lock(self) -> Response:
        """Without a PIN, this logs out."""
        if session := self._session():
            session.locks_at = -math.inf
            if not self._credentials.hashed("pin"):
                session.ends_at = -math.inf
        return jsonify()

    def idle(self) -> Response:
        """How long until this browser is shut out; null for never. A POST says that someone is using it."""
        if not (session := self._session()) or not (request.is_secure or "lockable" in g):
            return jsonify(seconds=None)
        return jsonify(
            seconds=min(session.ends_at, session.locks_at if "lockable" in g else math.inf) - time.monotonic()
        )

    def _is_from_this_site(self) -> bool:
        own = request.host_url.rstrip("/")
        # A link may open the front page, in a window that the linking site cannot see into.
        linked = (request.method, request.path, request.headers.get("Sec-Fetch-Dest")) == ("GET", "/", "document")
        if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not linked:
            return False
        try:
            host = urlsplit(own).hostname or ""
        except ValueError:
            return False
        return request.headers.get("Origin", own) == own and (is_loopback(host) or self._is_certified(host))

    def _is_certified(self, host: str) -> bool:
        if not request.is_secure:
            return False
        with suppress(ValueError):
            return bool(ipaddress.ip_address(host))  # no other site can make an address its own, as it can a name
        return host in self._names or f"*.{host.partition('.')[2]}" in self._names

    def _is_monitoring(self) -> bool:
        if request.path == "/metrics" and request.is_secure:
            return self._credentials.accepts_token(request.headers.get("Authorization", "").removeprefix("Bearer "))
        return request.path in ("/healthz", "/metrics")

    def _needed(self) -> Secret | None:
        session = self._session()
        if request.is_secure and not session:
            return "password"
        # A page can neither set nor remove Sec-Fetch-Site; older browsers are known by their name.
        browser = "Sec-Fetch-Site" in request.headers or request.user_agent.string.startswith("Mozilla/")
        unlocked = session and time.monotonic() < session.locks_at
        return "pin" if (browser or request.is_secure) and not unlocked and self._credentials.hashed("pin") else None

    def _password(self) -> str | None:
        """A session belongs to this, so a new password ends it, and one from loopback is no login."""
        return (self._credentials.hashed("password") or "") if request.is_secure else None

    def _session(self) -> Session | None:
        token = request.cookies.get(_cookie())
        return self._sessions.find(token, self._password(), time.monotonic()) if token else None


def _cookie() -> str:
    """Browsers share cookies among a machine's ports."""
    return f"{'__Host-' * request.is_secure}dermedge-{request.environ['SERVER_PORT']}"


def _refusal(status: int, why: str) -> Response:
    return make_response(jsonify(error=why), status)
