"""The fleet page over HTTP, and the login and the lock in a real browser."""

import json
import re
import shutil
import socket
from contextlib import ExitStack, closing
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from dermedge.errors import ConfigError
from dermedge.fleet.messages import Status
from dermedge.settings import load
from dermedge.web.config import WebConfig
from dermedge.web.credentials import Credentials
from dermedge_host.config import HostConfig
from dermedge_host.fleet import intake, membership
from dermedge_host.fleet.state import HostState
from dermedge_host.page import app
from dermedge_host.page.overview import CHART_HEIGHT, CHART_WIDTH, chart
from support import free_port, run

MARKUP = "<script>alert(1)</script>"


def get(port, path, method="GET"):
    try:
        with build_opener(ProxyHandler({})).open(Request(f"http://127.0.0.1:{port}{path}", method=method)) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def listed(text):
    return re.findall(r'<th scope="row">(room-\d+)', text)


@pytest.fixture
def folder(tmp_path):
    """A host with 1,000 devices: every tenth is offline, three drift, and one has a problem."""
    with closing(HostState(tmp_path)) as state, state.db.transaction():
        for number in range(1000):
            problem, drift = MARKUP if number == 7 else None, ["inputs", "errors"] * (number in (1, 2, 3))
            intake.note_status(state, f"room-{number:03}", Status(bool(number % 10), 2, problem, drift))
        for number, accuracy in ((1, 0.55), (2, 0.61)):
            columns = {"made_at": "2027-01-01T10:00:00", "manifest": "", "classes": "[]", "updates": "{}"}
            state.db.insert("releases", number=number, balanced_accuracy=accuracy, **columns)
        membership.enrol(state, "lost", "ab" * 32)
        membership.revoke(state, "lost")
    return tmp_path


def test_page_is_paged_filtered_and_read_only_and_keeps_text_as_text(folder):
    with app.fleet_page(HostConfig(state=folder, port=0), lambda: None) as port:
        _, first = get(port, "/")
        assert len(listed(first)) == 50 and "Page 1 of 20" in first and len(first) < 30_000
        assert "Release 2: 0.610" in first and "more verdicts are being corrected" in first
        assert listed(get(port, "/?page=99")[1])[-1] == "room-999"
        assert listed(get(port, "/?view=drifting&page=x")[1]) == ["room-001", "room-002", "room-003"]
        assert listed(get(port, "/?view=offline&search=ROOM-12")[1]) == ["room-120"]
        assert "&lt;script&gt;" in first and MARKUP not in first + get(port, f"/?view={MARKUP}&search=%22>{MARKUP}")[1]
        assert get(port, "/", "POST")[0] == 405


def test_metrics_and_health_follow_the_fleet_and_the_link(folder):
    link = [None]
    with app.fleet_page(HostConfig(state=folder, port=0), lambda: link[0]) as port:
        text = get(port, "/metrics")[1]
        values = {s.name: s.value for family in text_string_to_metric_families(text) for s in family.samples}
        counts = [values[f"dermedge_host_devices{kind}"] for kind in ("", "_offline", "_drifting", "_troubled")]
        assert counts == [1000, 100, 3, 1] and "room-" not in text
        assert get(port, "/healthz")[0] == 200
        link[0] = "the connection was lost"
        status, body = get(port, "/healthz")
        assert (status, json.loads(body)) == (503, {"ready": False}) and link[0] in get(port, "/")[1]


def test_second_host_takes_another_port_unless_it_was_told_which(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(app, "DEFAULT_PORT", used := taken.getsockname()[1])
        with app.fleet_page(HostConfig(state=tmp_path), lambda: None) as port:
            assert port != used and "None yet" in get(port, "/")[1]
        with pytest.raises(ConfigError, match="in use"), app.fleet_page(HostConfig(state=tmp_path, port=used), str):
            pass


@pytest.mark.parametrize("accuracies", [[1.0], [0.0, 0.0], [0.6, None, 0.6], [0.0, 1.0, 0.31]])
def test_chart_stays_within_its_frame(accuracies):
    points = chart([{"number": n, "balanced_accuracy": value} for n, value in enumerate(accuracies)]).points
    assert [point.accuracy for point in points] == [value for value in accuracies if value is not None]
    assert all(0 <= point.x <= CHART_WIDTH and 0 <= point.y <= CHART_HEIGHT for point in points)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_browser_logs_in_over_tls_and_is_locked_when_idle(folder):
    address = f"127.0.0.1:{free_port()}"
    result = run("dermedge_host", "listen", address, "--state", folder, input="correct horse\n")
    assert result.returncode == 0, result.stderr
    assert load(HostConfig, folder / "host.toml", {}).web.listen == address
    config = HostConfig(state=folder, port=0, web=WebConfig(listen=address, lock_seconds=5))
    expect.set_options(timeout=30_000)
    with ExitStack() as stack:
        stack.enter_context(app.fleet_page(config, lambda: None))
        browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium"))
        stack.callback(browser.close)
        page = browser.new_page(ignore_https_errors=True)
        page.goto(f"https://{address}/?view=drifting#devices")

        def log_in(password):
            page.get_by_label("Password").fill(password)
            page.keyboard.press("Enter")

        log_in("wrong")
        expect(page.get_by_role("alert")).to_have_text("That is not the password.")
        log_in("correct horse")
        page.get_by_role("button", name="Log out").click()
        expect(page.get_by_label("Password")).to_be_visible()
        Credentials(folder).set("pin", "2468")
        log_in("correct horse")
        expect(page.get_by_role("heading", name="Locked")).to_be_visible()
        for key in [*"2468", "Unlock"]:
            page.get_by_role("button", name=key).click()
        expect(page.get_by_role("rowheader", name="room-003")).to_be_visible()
        assert page.url.endswith("?view=drifting#devices")
