"""From `init` to `revoke`, on the real broker with the configuration that `init` writes."""

import json
import os
import shutil
import signal
import socket
import ssl
import sys
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from subprocess import check_call

import pytest
from cryptography import x509
from msgspec.structs import replace

from dermedge import certificates, cli
from dermedge.config import Config
from dermedge.doctor import checks
from dermedge.fleet.config import BrokerConfig
from dermedge.fleet.link import CONNECTED, Link
from dermedge.fleet.messages import MAX_MESSAGE_BYTES, Topics
from dermedge.fleet.signing import new_key
from dermedge.settings import load
from dermedge_host import cli as host_cli
from dermedge_host.cli.options import make_room
from dermedge_host.config import HostConfig
from dermedge_host.fleet import membership
from dermedge_host.fleet.state import HostState
from support import Service, eventually, free_port, write_classes

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
TOPICS = Topics("study")


def call(main, *args):
    """A command in this process. Returns its error, or None."""
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, args)))
    signal.signal(signal.SIGTERM, handler)
    return ended.value.code or None


class Site:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.state, self.port = folder, stack, folder / "the host", free_port()

    def host(self, *args):
        return call(host_cli.main, *args, "--state", self.state)

    def init(self):
        assert not self.host("init", "127.0.0.1", "--port", self.port, "--name", "study")
        return self

    def join(self, file, name, *args):
        if not (path := self.folder / f"{name}.toml").exists():
            path.write_text(f'state = "{name}"  # its own note\n')
        return call(cli.main, "join", file, "--config", path, *args)

    def enrol(self, name, *args, verb="enrol", into=None):
        file = self.folder / "carried"
        assert not self.host(verb, name, "--out", file, *args)
        assert not self.join(file, into or name)
        file.unlink()
        return self.config(into or name).fleet

    def config(self, name):
        return load(Config, self.folder / f"{name}.toml", {})

    @property
    def own(self):
        return load(HostConfig, self.state / "host.toml", {}).fleet

    def start_broker(self, configuration=None):
        if not MOSQUITTO:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("mosquitto is not installed")
        configuration = configuration or self.state / "mosquitto/mosquitto.conf"
        self.broker = Service(self.folder / "broker.log", MOSQUITTO, "-c", configuration)
        self.stack.callback(self.broker.stop)
        eventually(lambda: " running" in self.broker.log or self.broker.process.poll())
        assert self.broker.process.poll() is None, self.broker.log

    def reload_broker(self):
        before = self.broker.log.count("Reloading")
        self.broker.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.broker.log.count("Reloading") > before)

    def connect(self, config):
        """A link that hears all that it is allowed to."""
        link = self.stack.enter_context(Link(config, ["dermedge/#"]))
        assert link.receive(30) is CONNECTED, link.problem
        return link

    def outcome(self, config):
        """Why connecting fails, or None."""
        with Link(config, ["dermedge/#"]) as link:
            eventually(lambda: link.problem != "not connected yet")
            return link.problem


@pytest.fixture
def site(tmp_path):
    with ExitStack() as stack:
        yield Site(tmp_path, stack)


def heard(link):
    return {event.topic for event in iter(lambda: link.receive(0.3), None)}


def heard_before(link, last):
    """The broker keeps a sender's order, so nothing that it sent earlier can still come."""
    topics = set()
    while (event := link.receive(30)).payload != last:
        topics.add(event.topic)
    return topics


def up(device):
    return {TOPICS.up(device, kind) for kind in ("update", "fetch", "status")}


def down(device):
    return {TOPICS.release, *(TOPICS.down(device, kind) for kind in ("receipt", "chunk"))}


@contextmanager
def clock_moved(monkeypatch, days):
    moved = certificates.now() + timedelta(days=days)
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "now", lambda: moved)
        yield


def test_device_can_neither_read_nor_write_another_s_topics_nor_publish_a_release(site):
    configs = [site.init().own, site.enrol("north"), site.enrol("south")]
    site.start_broker()
    host, north, south = map(site.connect, configs)
    for topic in up("north") | up("south") | down("north") | down("south"):
        north.send(topic, b"from north", retain=topic == TOPICS.release)
    north.send(TOPICS.up("north", "status"), b"last")
    assert heard_before(host, b"last") == up("north")
    south.send(TOPICS.up("south", "update"), bytes(MAX_MESSAGE_BYTES))
    assert len(host.receive(30).payload) == MAX_MESSAGE_BYTES
    host.send(TOPICS.release, b"last")
    assert heard_before(north, b"last") == heard_before(south, b"last") == set()
    for topic in down("north") | down("south"):
        host.send(topic, b"from the host")
    host.send(TOPICS.release, b"last")
    assert (heard_before(north, b"last"), heard_before(south, b"last")) == (down("north"), down("south"))


def test_revoked_device_is_silenced_and_cannot_connect_even_once_its_name_is_used_again(site):
    own, first = site.init().own, site.enrol("north")
    renewed = site.enrol("north", verb="renew")
    assert not first.key_file.exists()
    site.start_broker()
    host, north, south = map(site.connect, [own, renewed, site.enrol("south")])
    assert not site.host("revoke", "north")
    site.reload_broker()
    north.send(TOPICS.up("north", "update"), b"still here")
    host.send(TOPICS.release, b"last")
    assert heard_before(south, b"last") == heard_before(host, b"last") == heard(north) == set()
    assert "has been revoked" in site.outcome(renewed)
    again = site.enrol("north", into="new card")
    site.reload_broker()
    assert "has been revoked" in site.outcome(renewed)
    site.connect(again).send(TOPICS.up("north", "update"), b"back")
    assert host.receive(30).payload == b"back"


def test_replacing_a_device_ends_its_old_keys_and_renewing_keeps_them(site):
    old = site.init().enrol("north")
    signing_key = old.signing_key_file.read_bytes()
    old = site.enrol("north", verb="renew")
    assert old.signing_key_file.read_bytes() == signing_key
    assert "--replace" in site.host("enrol", "north", "--out", site.folder / "again")
    new = site.enrol("north", "--replace", into="new card")
    assert new.signing_key_file.read_bytes() != signing_key
    assert not site.host("renew")
    site.start_broker()
    assert "has been revoked" in site.outcome(old)
    assert site.outcome(new) is site.outcome(site.own) is None


def test_stranger_is_refused(site, tmp_path):
    (other := tmp_path / "other").mkdir()
    own, foreign = site.init().own, Site(other, None).init().enrol("north")
    site.start_broker()
    for pair in ({}, {"cert_file": foreign.cert_file, "key_file": foreign.key_file}):
        assert "cannot connect" in site.outcome(BrokerConfig(broker=own.broker, ca_file=own.ca_file, **pair))


@pytest.mark.parametrize(("days", "words"), [(30, "clock is wrong: "), (-4000, "clock is wrong if today is not")])
def test_wrong_clock_is_named(site, monkeypatch, days, words):
    """Certificates that were made at another time are what a device with a wrong clock sees."""
    with clock_moved(monkeypatch, days):
        config = site.init().enrol("north")
    site.start_broker()
    assert words in site.outcome(config)
    (finding,) = checks.certificates(site.config("north"), None)
    assert finding.state == "failed" and "clock" in finding.detail


def test_doctor_warns_before_a_certificate_expires(site, monkeypatch):
    site.init().enrol("north")
    for days, state in ((0, "ok"), (3600, "advice")):
        with clock_moved(monkeypatch, days):
            assert [finding.state for finding in checks.certificates(site.config("north"), None)] == [state]


def test_revocation_list_lasts_as_long_as_the_authority_and_strict_tls_accepts_the_broker(site):
    own = site.init().own
    revoked = x509.load_pem_x509_crl((site.state / "mosquitto/revoked.crl").read_bytes())
    assert revoked.next_update_utc == certificates.read(own.ca_file).not_valid_after_utc
    site.start_broker()
    context = ssl.create_default_context(cafile=own.ca_file)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with context.wrap_socket(socket.create_connection(("127.0.0.1", site.port)), server_hostname="127.0.0.1") as link:
        assert link.getpeercert()


def test_enrolled_daemon_gets_its_release_and_no_secret_is_logged_or_readable(site, bundle_file, start_daemon, capsys):
    assert not site.init().host("publish", bundle_file)
    file = site.folder / "north.enrolment"
    assert not site.host("enrol", "north", "--out", file)
    site.start_broker()
    host = Service(site.folder / "host.log", sys.executable, "-m", "dermedge_host", "serve", "--state", site.state)
    site.stack.callback(host.stop)
    assert not site.join(file, "north")
    fleet = "[fleet]" + (site.folder / "north.toml").read_text().partition("[fleet]")[2]
    daemon = start_daemon(settings=fleet.replace('"enrolment-', '"../enrolment-'))
    assert eventually(lambda: daemon.client.status()["release"]) == 1
    said = host.log + daemon.log + site.broker.log + capsys.readouterr().out + json.dumps(daemon.client.status())
    secrets = [path for path in site.folder.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    assert len(secrets) == 9 and {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    assert not any(path.read_text().splitlines()[1] in said for path in secrets if path != file)


def test_existing_broker_with_passwords(site):
    folder = site.folder
    (folder / "users").touch(mode=0o600)
    for user in ("host", "north"):
        (folder / f"{user}.password").write_bytes(f"{user} sëcret\r\n".encode())
        check_call(["mosquitto_passwd", "-b", folder / "users", user, f"{user} sëcret"])
    text = f"user root\nlistener {site.port} 127.0.0.1\npassword_file {folder / 'users'}\n"
    (folder / "broker.conf").write_text(text)
    site.start_broker(folder / "broker.conf")
    assert not site.host("key")
    fleet = f'broker = "mqtt://127.0.0.1:{site.port}"\nusername = "host"\npassword_file = "../host.password"'
    (site.state / "host.toml").write_text(f"[fleet]\n{fleet}")
    assert "existing broker" in site.host("init", "127.0.0.1")
    assert "--username" in site.host("enrol", "north", "--out", folder / "file")
    config = site.enrol("north", "--username", "north", "--password-file", folder / "north.password")
    assert site.outcome(config) is site.outcome(site.own) is None
    assert not site.host("revoke", "north")
    with closing(HostState(site.state)) as state:
        assert not membership.is_enrolled(state, "north")


def test_existing_broker_with_certificates(site, tmp_path):
    (other := tmp_path / "other").mkdir()
    theirs = Site(other, site.stack).init()
    own, given = theirs.own, theirs.enrol("north")
    theirs.start_broker()
    assert not site.host("key")
    lines = [f'{key} = "{getattr(own, key)}"' for key in ("broker", "ca_file", "cert_file", "key_file")]
    (site.state / "host.toml").write_text("\n".join(["[fleet]", *lines]))
    pair = ["--cert", given.cert_file, "--key", given.key_file]
    assert "is for north" in site.host("enrol", "south", *pair, "--out", tmp_path / "file")
    assert "cannot be used" in site.host("enrol", "north", *pair[:3], own.key_file, "--out", tmp_path / "file")
    assert site.outcome(site.enrol("north", *pair)) is None


@pytest.mark.parametrize("name", ["dermedge-host", "a/b", "+", "a\nuser b", ""])
def test_name_that_could_bend_the_access_rules_is_refused(site, name):
    assert "no valid name" in site.init().host("enrol", name, "--out", site.folder / "file")


@pytest.mark.parametrize("args", [["mqtts://broker"], ["a b"], ["broker", "--port", "0"], ["broker", "--name", "#"]])
def test_init_refuses_bad_input_and_makes_nothing(site, args):
    assert site.host("init", *args) and not site.state.exists()


def test_join_keeps_the_settings_and_refuses_a_wrong_or_broken_file(site):
    for name in ("north", "south"):
        assert not site.init().host("enrol", name, "--out", site.folder / f"{name}.enrolment")
    file, settings = site.folder / "north.enrolment", site.folder / "north.toml"
    text = file.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        file.write_text(text, encoding=encoding, newline="\r\n")
        assert not site.join(file, "north")
    before = settings.read_text()
    assert "# its own note" in before
    assert "--replace" in site.join(site.folder / "south.enrolment", "north")
    for broken in (text[:-200], "", text.replace("mqtts:", "ftp:"), text.replace("BEGIN PRIVATE", "BEGIN")):
        file.write_text(broken)
        error = site.join(file, "north")
        assert "enrol" in error and "KEY--" not in error
    assert settings.read_text() == before and len(list(site.folder.glob("enrolment-*"))) == 1


def test_restored_host_has_its_keys_and_a_revoked_device_stays_out(site, tmp_path):
    north, south = site.init().enrol("north"), site.enrol("south")
    file, later = tmp_path / "host.backup", tmp_path / "later.backup"
    assert not site.host("backup", file)
    assert not site.host("revoke", "north") and not site.host("restore", file)
    with closing(HostState(site.state)) as state:
        assert state.db.get("restored") and [membership.is_enrolled(state, name) for name in ("north", "south")] == [
            False,
            True,
        ]
    assert not site.host("backup", later)
    shutil.rmtree(site.state)
    site.state = tmp_path / "new machine"
    assert not site.host("restore", later)
    site.init().start_broker()
    with closing(HostState(site.state)) as state:
        assert state.public_key == south.host_key
    assert "has been revoked" in site.outcome(north)
    assert site.outcome(south) is site.outcome(site.own) is None


@pytest.mark.skipif(os.geteuid(), reason="only root can give files away")
def test_what_root_sets_up_belongs_to_the_service(site):
    for state in (site.state, site.folder / "north"):
        state.mkdir()
        os.chown(state, 4321, 4321)
    config = site.init().enrol("north")
    private = [path for path in site.state.rglob("*") if "mosquitto" not in path.parts]
    assert {path.stat().st_uid for path in [*private, config.key_file, config.signing_key_file]} == {4321}


def test_restore_keeps_a_key_that_devices_have_moved_on_to(site, tmp_path):
    assert not site.init().host("backup", file := tmp_path / "host.backup")
    assert not site.host("rotate")
    rotated = (key := site.state / "signing-key.pem").read_bytes()
    assert not site.host("restore", file)
    assert key.read_bytes() == rotated
    key.write_bytes(stranger := new_key())
    assert not site.host("restore", file)
    assert key.read_bytes() not in (rotated, stranger)


def test_monitor_reads_statuses_verdicts_and_the_release_and_nothing_else(site):
    own, folder = site.init().own, site.state / "authority"
    configs = [
        own,
        site.enrol("north"),
        replace(own, cert_file=folder / "monitor.crt", key_file=folder / "monitor.key"),
    ]
    site.start_broker()
    host, north, monitor = map(site.connect, configs)
    for topic in up("north"):
        north.send(topic, b"from north")
    north.send(TOPICS.up("north", "verdict"), b"last")
    assert heard_before(monitor, b"last") == {TOPICS.up("north", "status")}
    monitor.send(TOPICS.release, b"from the monitor")
    assert heard(north) == set()
    host.send(TOPICS.down("north", "chunk"), b"from the host")
    host.send(TOPICS.release, b"last")
    assert heard_before(monitor, b"last") == set()


def test_no_command_writes_over_a_file_of_another_kind(site, bundle_file, tmp_path):
    write_classes(images := tmp_path / "images", 2)
    (precious := tmp_path / "labels.csv").write_text("image,label")
    assert not site.init().host("publish", bundle_file)
    errors = [
        site.host("export", precious),
        call(host_cli.main, "train", images, "--out", precious),
        call(host_cli.main, "evaluate", bundle_file, images, "--report", precious),
    ]
    assert all("name another file" in error for error in errors) and precious.read_text() == "image,label"
    for _ in range(2):
        assert not site.host("export", tmp_path / "release.zip")
        assert not call(host_cli.main, "evaluate", bundle_file, images, "--report", tmp_path / "report.html")
    make_room(bundle_file, "bundle", b"manifest.json")
