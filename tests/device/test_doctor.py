import json
import os
import shutil
import socket
import time
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from dermedge.config import Config
from dermedge.doctor import checks, runner
from dermedge.fleet.config import BrokerConfig, FleetConfig
from dermedge.fleet.link import CONNECTED, Link
from dermedge.fleet.messages import Release, Topics
from dermedge.fleet.signing import sign
from support import Service, eventually, free_port, run

MOSQUITTO = shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto")


def doctor(*args, **options):
    result = run("dermedge", "doctor", "--json", *args, **options)
    found = [json.loads(line) for line in result.stdout.splitlines()]
    assert all(finding["fix"] for finding in found if finding["state"] != "ok"), found
    return result.returncode, {finding["check"]: finding for finding in found}


def settings(folder, text=""):
    (path := folder / "device.toml").write_text(f'state = "state"\nport = {free_port()}\n{text}')
    return "--config", path


def states(found, *names):
    return [found[name]["state"] for name in names]


@pytest.mark.skipif(runner.SYSTEM_CONFIG.exists(), reason="dermedge is installed on this machine")
def test_plain_machine_gets_advice_and_is_left_as_it_was(tmp_path):
    result = run("dermedge", "doctor", env={**os.environ, "XDG_STATE_HOME": str(tmp_path)})
    assert result.returncode == 0 and "failed" not in result.stdout and "fix: set `source`" in result.stdout
    assert all(name in result.stdout for name in checks.CHECKS)
    assert not list(tmp_path.iterdir())


def test_system_settings_are_the_default(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "SYSTEM_CONFIG", path := settings(tmp_path)[1])
    assert next(runner.examine(None)).detail == str(path)


def test_working_device_passes(tmp_path, bundle_file):
    status, found = doctor(*settings(tmp_path, f'model = "{bundle_file}"\nsource = "sim:"'))
    assert (status, states(found, "settings", "camera", "model", "back end", "permissions")) == (0, ["ok"] * 5)


def test_every_fault_is_named_in_one_run(tmp_path):
    (tmp_path / "state").touch()
    text = f'''model = "missing.bundle"\nsource = "usb:{tmp_path}/video"\n[handpiece]\nport = "tty"
        [fleet]\nbroker = "mqtt://127.0.0.1:{free_port()}"\nhost_key = "{"ab" * 32}"'''
    status, found = doctor(*settings(tmp_path, text))
    causes = {name: finding["detail"] for name, finding in found.items() if finding["state"] == "failed"}
    expected = {
        "camera": "plug it in",
        "handpiece": "plug it in",
        "model": "missing.bundle",
        "broker": "Connection refused",
        "permissions": "is not a folder",
    }
    assert status == 1 and causes.keys() == expected.keys()
    assert all(words in causes[name] for name, words in expected.items()), causes


def test_bad_settings_are_named_and_the_rest_is_still_checked(tmp_path):
    status, found = doctor(*settings(tmp_path, "treads = 2"))
    assert status == 1 and "treads" in found["settings"]["detail"] and found["back end"]["state"] == "ok"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import os, signal; print('noise'); os.kill(os.getpid(), signal.SIGILL)", "Illegal instruction"),
        ("raise ImportError('built for another NumPy')", "built for another NumPy"),
    ],
)
def test_library_that_crashes_on_import_costs_only_its_checks(tmp_path, code, words):
    (tmp_path / "onnxruntime.py").write_text(code)
    status, found = doctor(*settings(tmp_path), env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert status == 1 and words in found["back end"]["detail"]
    assert "NumPy" in words or "onnxruntime.py" in found["back end"]["detail"]
    assert found["permissions"]["state"] == "ok"


def test_library_that_hangs_on_import_is_reported(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(runner, "CHECKS", ["back end"])
    monkeypatch.setattr(runner, "CHECK_SECONDS", 1)
    assert "hangs" in list(runner.examine(settings(tmp_path)[1]))[-1].detail


def test_running_daemon_speaks_for_its_port_and_broker(start_daemon, bundle_file):
    far, near = os.openpty()
    with socket.create_server(("127.0.0.1", 0)) as broker, os.fdopen(far), os.fdopen(near):
        text = f'''source = "sim:"\n[handpiece]\nport = "{os.ttyname(near)}"
            [fleet]\nbroker = "mqtt://127.0.0.1:{broker.getsockname()[1]}"\nhost_key = "{"ab" * 32}"'''
        daemon = start_daemon("--model", bundle_file, settings=text)
        with broker.accept()[0]:
            _, found = doctor("--config", daemon.config)
            broker.setblocking(False)
            with pytest.raises(BlockingIOError):
                broker.accept()
    assert states(found, "daemon", "camera", "model", "broker") == ["ok", "ok", "ok", "failed"]
    assert "another program" not in found["handpiece"]["detail"]


@pytest.mark.skipif(not MOSQUITTO, reason="needs mosquitto")
def test_broker_s_release_shows_whether_the_host_key_is_right(tmp_path):
    port, key = free_port(), Ed25519PrivateKey.generate()
    address = f"mqtt://127.0.0.1:{port}"

    def visit(host_key):
        (finding,) = checks.broker(Config(fleet=FleetConfig(broker=address, host_key=host_key)), None)
        return finding

    broker = Service(tmp_path / "broker.log", MOSQUITTO, "-p", port)
    try:
        with Link(BrokerConfig(broker=address), [topic := Topics("default").release]) as host:
            assert host.receive(30) is CONNECTED
            assert visit("ab" * 32).state == "advice"
            host.send(topic, sign(Release(7, "0" * 64, 1, 0), key), retain=True)
            eventually(lambda: host.receive(1))
        assert "release 7" in visit(key.public_key().public_bytes_raw().hex()).detail
        assert "dermedge-host key" in visit("ab" * 32).fix
    finally:
        broker.stop()


def test_clock_from_before_the_installation_fails(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 0)
    assert [finding.state for finding in checks.clock(Config(), None)] == ["failed"]


@pytest.mark.parametrize(("free", "state"), [(10**10, "ok"), (10**9, "advice"), (10**8, "failed")])
def test_disk(monkeypatch, free, state):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    assert [finding.state for finding in checks.disk(Config(), None)] == [state]


def test_key_that_everyone_can_read_is_pointed_out(tmp_path):
    (key := tmp_path / "own.key").touch()
    key.chmod(0o644)
    (finding,) = checks.permissions(Config(state=tmp_path, fleet=FleetConfig(host_key="ab" * 32, key_file=key)), None)
    assert "chmod 640" in finding.fix
