"""The access layer, around a small app on real sockets."""

import ssl
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPSConnection
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from flask import Flask, Response

from dermedge.config import Config
from dermedge.errors import ConfigError
from dermedge.settings import load
from dermedge.web import guard
from dermedge.web.config import WebConfig
from dermedge.web.credentials import Credentials
from dermedge.web.server import serving
from dermedge.web.sessions import MAX_ENTRIES, SESSION_SECONDS, Guesses
from support import free_port, run

PASSWORD, PIN = "corrèct horse", "2468"
BROWSER = {"Sec-Fetch-Site": "same-origin"}


class Visitor:
    def __init__(self, connect, headers):
        self._connect, self.headers = connect, dict(headers)

    def open(self, path, method="GET", body=None, **headers):
        connection = self._connect()
        connection.request(method, path, body, {**self.headers, **headers})
        return connection

    def ask(self, *args, **headers):
        with closing(self.open(*args, **headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def status(self, path="/cases", method="GET", **headers):
        return self.ask(path, method, **headers).status

    def enter(self, secret):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        response = self.ask("/access/enter", "POST", urlencode({"secret": secret}), **form)
        if cookie := response.getheader("Set-Cookie"):
            self.headers["Cookie"] = cookie.partition(";")[0]
        return response


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    """Settings after `dermedge listen`."""
    (path := tmp_path_factory.mktemp("opened") / "device.toml").write_text('state = "state"\n')
    address = f"127.0.0.1:{free_port()}"
    result = run("dermedge", "listen", address, "--name", "room.example", "--config", path, input=f"{PASSWORD}\r\n")
    assert result.returncode == 0 and PASSWORD not in result.stdout, result.stderr
    return load(Config, path, {})


@pytest.fixture
def site(opened, monkeypatch):
    site = SimpleNamespace(now=0.0, credentials=Credentials(opened.state), more=threading.Semaphore(0))
    monkeypatch.setattr(guard, "time", SimpleNamespace(monotonic=lambda: site.now))
    app = Flask(__name__)
    for path in ("/", "/cases", "/healthz", "/metrics"):
        app.add_url_rule(path, path, lambda: "answered", methods=["GET", "POST"])

    @app.get("/stream")
    def stream():
        def frames():
            yield b"before"
            site.more.acquire(timeout=30)
            yield b"after"

        return Response(frames())

    context = ssl.create_default_context(cafile=site.credentials.certificate)
    with ExitStack() as stack:
        stack.callback(site.credentials.remove, "pin")
        port = stack.enter_context(serving(app, 0, opened.web, opened.state))
        site.local = lambda **headers: Visitor(lambda: HTTPConnection("127.0.0.1", port), headers)
        site.remote = lambda: Visitor(lambda: HTTPSConnection(opened.web.listen, context=context), {})
        yield site


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
        {"Origin": "https://elsewhere.example"},
        {"Origin": "null"},
        {"Host": "elsewhere.example"},
        {"Host": "["},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_site_gets_nothing(site, headers):
    (remote := site.remote()).enter(PASSWORD)
    for visitor in (site.local(), remote):
        assert visitor.status() == 200
        assert {visitor.status(method=method, **headers) for method in ("GET", "POST")} <= {400, 403}


def test_link_on_another_site_opens_the_front_page_but_not_in_a_frame(site):
    visitor = site.local(**{"Sec-Fetch-Site": "cross-site"})
    assert [visitor.status("/", **{"Sec-Fetch-Dest": where}) for where in ("document", "iframe")] == [200, 403]


def test_answers_are_not_kept_framed_or_sniffed(site):
    for path in ("/cases", "/missing"):
        headers = site.local().ask(path).headers
        assert "frame-ancestors 'none'" in headers["Content-Security-Policy"]
        assert (headers["Cache-Control"], headers["X-Content-Type-Options"]) == ("no-store", "nosniff")


def test_network_needs_the_password_and_a_login_ends(site, caplog):
    visitor = site.remote()
    assert (visitor.status(), visitor.enter("wrong guess").status, visitor.status()) == (401, 401, 401)
    assert "Log in" in visitor.ask("/cases", Accept="text/html").text
    cookie = visitor.enter("corre\u0300ct horse").getheader("Set-Cookie")
    assert all(word in cookie for word in ("__Host-", "Secure", "HttpOnly", "SameSite=Lax"))
    assert visitor.status() == visitor.status(Host="room.example") == 200
    assert (visitor.status("/access/lock", "POST"), visitor.status()) == (200, 401)
    visitor.enter(PASSWORD)
    site.credentials.set("password", PASSWORD)
    assert visitor.status() == 401
    visitor.enter(PASSWORD)
    site.now += SESSION_SECONDS
    assert visitor.status() == 401
    assert "a wrong password came" in caplog.text and "wrong guess" not in caplog.text


def test_prometheus_gets_metrics_with_its_token_and_nothing_else(site):
    site.credentials.set("pin", PIN)
    visitor, token = site.remote(), {"Authorization": f"Bearer {site.credentials.token.read_text()}"}
    assert [visitor.status(path) for path in ("/healthz", "/metrics")] == [200, 401]
    assert [visitor.status(path, **token) for path in ("/metrics", "/cases")] == [200, 401]
    assert visitor.status("/metrics", Authorization="Bearer é") == 401


def test_idle_browser_is_locked_out_while_programs_on_loopback_go_on(site):
    browser = site.local(**BROWSER)
    assert browser.status() == 200
    site.credentials.set("pin", PIN)
    assert (browser.status(), browser.enter(PIN).status, browser.status()) == (401, 200, 200)
    site.now += 299
    assert browser.status("/access/idle", "POST") == 200
    site.now += 299
    assert browser.status() == 200  # looking is no activity
    site.now += 2
    assert [browser.status(), browser.status(method="POST"), browser.status("/access/idle", "POST")] == [401] * 3
    assert site.local(**{"User-Agent": "Mozilla/5.0"}).status() == 401
    assert [site.local().status(), browser.status("/healthz"), browser.status("/metrics")] == [200] * 3


def test_pin_is_no_login_and_locks_a_login_too(site):
    site.credentials.set("pin", PIN)
    local, remote = site.local(**BROWSER), site.remote()
    local.enter(PIN)
    assert remote.enter(PIN).status == 401
    remote.enter(PASSWORD)
    borrowed = f"{remote.headers['Cookie'].partition('=')[0]}={local.headers['Cookie'].partition('=')[2]}"
    assert remote.status(Cookie=borrowed) == 401
    site.now += 301
    assert (remote.status(), remote.enter(PIN).status, remote.status()) == (401, 200, 200)


def test_stream_ends_at_the_lock(site):
    site.credentials.set("pin", PIN)
    (browser := site.local(**BROWSER)).enter(PIN)
    with closing(browser.open("/stream")) as connection:
        response = connection.getresponse()
        assert response.read(6) == b"before"
        browser.status("/access/lock", "POST")
        site.more.release()
        assert response.read() == b""


def test_guessing_has_to_wait_even_for_the_right_answer(site):
    site.credentials.set("pin", PIN)
    browser = site.local(**BROWSER)
    assert [browser.enter(f"000{guess}").status for guess in range(6)] == [401] * 5 + [429]
    assert browser.enter(PIN).getheader("Retry-After") == "30"
    site.now += 30
    assert (browser.enter("1111").status, browser.enter(PIN).getheader("Retry-After")) == (401, "60")
    site.now += 60
    assert browser.enter(PIN).status == 200


def test_ever_new_addresses_gain_no_guesses():
    guesses = Guesses()
    for number in range(MAX_ENTRIES + 5):
        guesses.note(str(number), right=False, now=0)
    assert guesses.wait("another", 0) == 30 and not guesses.wait("1", 0)


def test_secrets_are_private_and_hashed(opened):
    files = list((opened.state / "access").iterdir())
    assert {file.stat().st_mode & 0o777 for file in files} == {0o600}
    assert not any(b"horse" in file.read_bytes() for file in files)


@pytest.mark.parametrize(("secret", "text"), [("pin", "123"), ("pin", "12a4"), ("pin", ""), ("password", "short")])
def test_weak_secret_is_refused(tmp_path, secret, text):
    with pytest.raises(ConfigError):
        Credentials(tmp_path).set(secret, text)


def test_network_is_never_served_without_a_password(tmp_path):
    config = WebConfig(listen=f"127.0.0.1:{free_port()}")
    with pytest.raises(ConfigError, match="needs a password"), serving(Flask(__name__), 0, config, tmp_path):
        pass


@pytest.mark.parametrize("text", ["8443", "0.0.0.0", "https://a:1", "a:0", "a:99999", "a:1/b", ""])
def test_address_must_have_a_host_and_a_port(text):
    with pytest.raises(ValueError, match="ADDRESS:PORT"):
        WebConfig(listen=text)
