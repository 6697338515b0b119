"""Checks of the broker, and of the certificates and the clock that TLS depends on."""

import ctypes
import sys
import time
from pathlib import Path

from dermedge.clock import wrong_clock
from dermedge.config import Config
from dermedge.doctor.finding import AS_SERVICE, Finding, Findings, Status, problems_of
from dermedge.errors import DermedgeError
from dermedge.fleet.config import FleetConfig

BROKER_SECONDS = 10
_TIME_ERROR = 5  # adjtimex(2): the clock is not synchronised
_BROKER_FIXES = {
    "revoked": "on the host: dermedge-host enrol NAME; then here: dermedge join FILE",
    "expired": "check both machines' clocks; if they are right, see docs/privacy.md on renewing certificates",
    "clock is wrong": "set the clock: sudo timedatectl set-ntp true",
    "KEY_VALUES": "set fleet.key_file to the key that belongs to fleet.cert_file",
    "mismatch": "write fleet.broker with the name that is in the broker's certificate",
    "verify failed": "set fleet.ca_file to the authority that signed the broker's certificate",
    "refused: Not": "check fleet.username and fleet.password_file, or the certificate's common name",
    "": "check that the broker runs, and [fleet]: its address, and the certificate that it asks for",
}


def broker(config: Config, status: Status) -> Findings:
    from dermedge.fleet.link import certified_name

    if not config.fleet:
        yield Finding(
            "broker", "advice", "none is set, so this device learns alone", "to join a fleet: dermedge join FILE"
        )
        return
    if status and status["fleet"]:
        outcome, release = status["fleet"]["link"], None
    else:
        outcome, release = _visit_broker(config.fleet)
    for problem in problems_of(status, "refused a release") if status else ():
        release = Finding("broker", "failed", problem, "compare fleet.host_key with `dermedge-host key`, or upgrade")
    if (
        outcome == "connected"
        and config.fleet.device
        and (name := certified_name(config.fleet)) not in (None, config.fleet.device)
    ):
        detail = f"fleet.device is {config.fleet.device}, but the certificate is for {name}"
        release = Finding("broker", "failed", detail, "remove fleet.device, or use this device's own certificate")
    if outcome != "connected":
        fix = next(fix for symptom, fix in _BROKER_FIXES.items() if symptom in outcome)
        yield Finding("broker", "failed", f"{config.fleet.broker}: {outcome}", fix)
    else:
        yield release or Finding("broker", "ok", f"the daemon is connected to {config.fleet.broker}")


def _visit_broker(fleet: FleetConfig) -> tuple[str, Finding | None]:
    """How connecting went, and what the retained release shows. Nothing is published."""
    from dermedge.fleet.link import CONNECTED, Link
    from dermedge.fleet.messages import Release, Topics
    from dermedge.fleet.signing import verify

    try:
        link = Link(fleet, [Topics(fleet.name).release])
    except DermedgeError as error:
        return str(error), None
    untried, deadline = link.problem, time.monotonic() + BROKER_SECONDS
    with link:
        while link.problem == untried and time.monotonic() < deadline:
            time.sleep(0.05)
        if link.problem:
            return f"no answer in {BROKER_SECONDS} s" if link.problem == untried else link.problem, None
        event = next((event for event in iter(lambda: link.receive(2), None) if event is not CONNECTED), None)
    if not event:
        fix = "on the host: dermedge-host publish BUNDLE; or check fleet.name and the broker's access rules"
        return "connected", Finding("broker", "advice", f"{fleet.broker} answers, and has no release", fix)
    try:
        number = verify(event.payload, Release, fleet.host_key).number
    except DermedgeError as error:
        fix = "set fleet.host_key to what `dermedge-host key` prints"
        return "connected", Finding("broker", "failed", str(error), fix)
    return "connected", Finding("broker", "ok", f"{fleet.broker} has release {number}, signed by the host")


def certificates(config: Config, status: Status) -> Findings:
    from dermedge.certificates import RENEW_WITHIN, now, read, untimely
    from dermedge.web.credentials import Credentials

    page = config.web.listen and (config.web.cert_file or Credentials(config.state).certificate)
    renewals = {
        config.fleet and config.fleet.cert_file: "on the host: dermedge-host renew NAME; then here: dermedge join FILE",
        page: "replace web.cert_file" if config.web.cert_file else f"sudo dermedge listen {config.web.listen}",
    }
    used = {path: fix for path, fix in renewals.items() if isinstance(path, Path)}
    for path, fix in used.items():
        try:
            certificate = read(path)
        except DermedgeError as error:
            denied = isinstance(error.__cause__, PermissionError)
            yield Finding("certificates", "advice" if denied else "failed", str(error), AS_SERVICE if denied else fix)
            continue
        end = certificate.not_valid_after_utc
        if why := untimely(certificate, str(path)):
            yield Finding("certificates", "failed", why, f"set the clock; if it is right, {fix}")
        elif end - now() < RENEW_WITHIN:
            yield Finding("certificates", "advice", f"{path} expires on {end:%Y-%m-%d}", fix)
        else:
            yield Finding("certificates", "ok", f"{path} is valid until {end:%Y-%m-%d}")
    if not used:
        yield Finding("certificates", "ok", "none is in use")


def clock(config: Config, status: Status) -> Findings:
    now, fix = time.strftime("%Y-%m-%d %H:%M %Z"), "sudo timedatectl set-ntp true, or fit the clock's battery"
    if why := wrong_clock():
        yield Finding("clock", "failed", why, fix)
    # With no mode set in it, the structure is only filled in.
    elif sys.platform == "linux" and ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512)) in (-1, _TIME_ERROR):
        yield Finding("clock", "advice", f"{now}, not known to be synchronised", fix)
    else:
        yield Finding("clock", "ok", now)
