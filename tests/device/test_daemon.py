"""`dermedge run` as a process, with the commands that talk to it."""

import json
import os
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from support import NEW_CLASS, eventually, free_port, jpeg, patients, run


def request(daemon, method, path, body=None, **headers):
    with closing(HTTPConnection("127.0.0.1", daemon.port)) as connection:
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.read()


def test_capture_label_correct_and_erase_across_a_kill(start_daemon, bundle_file, tmp_path):
    daemon = start_daemon("--model", bundle_file, "--source", "sim:")
    (tmp_path / "photo.jpg").write_bytes(image := jpeg("ringed", 700))
    assert request(daemon, "GET", "/healthz")[0] == 200
    assert daemon.cli("capture").stdout.startswith("case 1")
    assert daemon.cli("capture", tmp_path / "photo.jpg", "--patient", "O'Neil & Co").stdout.startswith("case 2  ringed")
    assert daemon.cli("label", 2, "Even").stdout == "case 2  even\n"
    daemon.kill()
    daemon.start()
    assert daemon.cli("label", 2, "ringed").returncode == daemon.cli("erase", 1).returncode == 0
    (case,) = map(json.loads, daemon.cli("cases", "--json").stdout.splitlines())
    assert (case["number"], case["label"], case["patient"], case["file"]) == (2, "ringed", "O'Neil & Co", "photo.jpg")
    assert request(daemon, "GET", "/v1/cases/2/image") == (200, image)
    assert "O'Neil & Co" in daemon.cli("cases").stdout
    assert "1, of which 1 labelled" in daemon.cli("status").stdout
    assert daemon.stop() == 0


def test_it_learns_in_the_background_while_the_broker_is_down(start_daemon, bundle_file):
    fleet = f'[fleet]\nbroker = "mqtt://127.0.0.1:{free_port()}"\nhost_key = "{"ab" * 32}"'
    daemon = start_daemon("--model", bundle_file, settings=f"[learning]\ndelay_seconds = 0.2\n{fleet}")
    for seed, patient in enumerate(patients("p", 8)):
        daemon.client.label(
            daemon.client.capture(jpeg(NEW_CLASS, seed), patient=patient)["number"], NEW_CLASS, new_class=True
        )
    eventually(lambda: daemon.client.capture(jpeg(NEW_CLASS, 50))["verdict"]["label"] == NEW_CLASS)
    waiting = eventually(lambda: daemon.client.status()["fleet"]["outbox_bytes"])
    daemon.kill()
    daemon.start()
    assert daemon.client.status()["fleet"]["outbox_bytes"] == waiting
    assert "cannot connect" in daemon.cli("status").stdout
    assert daemon.stop() == 0


def test_a_watched_folder_gives_each_image_once(start_daemon, bundle_file, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    (inbox / "old.jpg").write_bytes(jpeg(seed=1))
    daemon = start_daemon("--model", bundle_file, "--source", inbox)

    def files():
        return sorted(case["file"] for case in daemon.client.cases())

    (inbox / "._junk.jpg").write_bytes(b"junk")
    (inbox / "slow.JPG").write_bytes(jpeg(seed=2)[:3000])
    eventually(lambda: "unreadable: slow.JPG" in daemon.cli("status").stdout)
    (inbox / "slow.JPG").write_bytes(jpeg(seed=2))
    (inbox / "DCIM").mkdir()
    (inbox / "DCIM" / os.fsdecode(b"\xe9.png")).write_bytes(jpeg(seed=3))
    eventually(lambda: files() == ["DCIM/\\udce9.png", "old.jpg", "slow.JPG"])
    daemon.client.erase(1)
    daemon.stop()
    (inbox / "slow.JPG").touch()
    (inbox / "z.jpg").write_bytes(jpeg(seed=4))
    daemon.start()
    eventually(lambda: "z.jpg" in files())
    time.sleep(0.6)
    assert files() == ["DCIM/\\udce9.png", "slow.JPG", "z.jpg"]
    assert (inbox / "old.jpg").exists()
    time.sleep(2.5)  # the folder has been quiet for long enough not to be listed again
    (inbox / "z.jpg").write_bytes(jpeg(seed=5))
    eventually(lambda: files().count("z.jpg") == 2, timeout=30)
    assert daemon.client.status()["problems"] == []


def test_bad_requests_get_one_clear_error_and_change_nothing(start_daemon, bundle_file, tmp_path):
    daemon = start_daemon("--model", bundle_file)
    (tmp_path / "empty.jpg").touch()
    daemon.client.capture(jpeg())
    for args, cause in [
        (["capture"], "no camera"),
        (["capture", tmp_path / "empty.jpg"], "not a JPEG"),
        (["capture", tmp_path / "gone.jpg"], "No such file"),
        (["label", 9, "even"], "no case 9"),
        (["label", 10**30, "even"], "no case"),
        (["label", 1, "evn"], "--new-class"),
        (["label", 1, " ", "--new-class"], "printable"),
        (["cases", "--limit", 0], "limit"),
    ]:
        result = daemon.cli(*args)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
        assert cause in result.stderr
    for body in (b"", b"{}", b'{"label": 3}', b'{"label": "\xff"}', b"[" * 5000):
        assert request(daemon, "PUT", "/v1/cases/1/label", body)[0] == 400
    assert [case["label"] for case in daemon.client.cases()] == [None]
    assert "Traceback" not in daemon.log


def test_another_sites_page_can_neither_read_nor_change(start_daemon, bundle_file):
    daemon = start_daemon("--model", bundle_file, "--source", "sim:")
    for headers in ({"Host": "rebound.invalid"}, {"Origin": "http://other.invalid"}, {"Sec_Fetch_Site": "cross-site"}):
        assert (
            request(daemon, "GET", "/v1/cases", **headers)[0]
            == request(daemon, "POST", "/v1/cases", **headers)[0]
            == 403
        )
    assert daemon.client.cases() == []


def test_a_second_daemon_names_what_is_taken(start_daemon, bundle_file, tmp_path):
    daemon = start_daemon("--model", bundle_file)
    for state, port, cause in (
        (daemon.state, free_port(), "another daemon"),
        (tmp_path / "other", daemon.port, "port"),
    ):
        result = run("dermedge", "run", "--model", bundle_file, "--state", state, "--port", port)
        assert (result.returncode, cause in result.stderr) == (1, True)


@pytest.mark.parametrize("command", ["run", "status"])
def test_without_a_model_or_a_daemon_the_error_says_what_to_do(tmp_path, command):
    result = run("dermedge", command, "--port", free_port(), env=os.environ | {"XDG_STATE_HOME": str(tmp_path)})
    assert result.returncode == 1
    assert {"run": "--model", "status": "dermedge run"}[command] in result.stderr
