"""Commands that let devices in, and shut them out."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from dermedge.commands import Args, Command
from dermedge.errors import ConfigError
from dermedge.files import write_secret
from dermedge_host.cli.options import broker_folder, check_name, host_state
from dermedge_host.errors import FleetError

if TYPE_CHECKING:
    from dermedge.fleet.enrolment import Enrolment
    from dermedge_host.config import HostConfig
    from dermedge_host.fleet.state import HostState

RELOAD = "`sudo systemctl reload mosquitto`, or send it SIGHUP"


def register(command: Command) -> None:
    add_enrol, add_renew = command(enrol, state=True), command(renew, state=True)
    add_enrol("device", metavar="NAME")
    add_enrol("--replace", action="store_true", help="it is enrolled already, and its old keys are to stop working")
    add_renew("device", nargs="?", metavar="NAME", help="without one, renew the broker's and the host's own")
    for add in (add_enrol, add_renew):
        add("--out", type=Path, metavar="FILE", help="default NAME.enrolment")
        add("--cert", type=Path, metavar="FILE", help="for an existing broker: the device's certificate")
        add("--key", type=Path, metavar="FILE", help="and its key")
        add("--username", metavar="USER", help="for an existing broker: the device's user")
        add("--password-file", type=Path, metavar="FILE", help="and its password")
    command(revoke, state=True)("device", metavar="NAME")


def enrol(args: Args) -> None:
    """write the one file that a device needs for `dermedge join`"""
    from dermedge.fleet.signing import load_key, new_key, public_hex
    from dermedge_host.fleet import membership

    with host_state(args) as (settings, state):
        if membership.is_enrolled(state, args.device) and not args.replace:
            raise FleetError(f"{args.device} is enrolled already; `renew` it, or for a new SD card add --replace")
        enrolment, out = _prepare(args, settings, state)
        reload = _certify(args, settings, enrolment, replace=args.replace)
        enrolment.files["signing_key_file"] = (key := new_key()).decode()
        with state.db.transaction():
            membership.enrol(state, args.device, public_hex(load_key(key)))
            _deliver(enrolment, out)
    if reload:
        print(f"the broker must hear of this: {RELOAD}")


def renew(args: Args) -> None:
    """write a file with a device's new certificate or password, or renew the broker's and the host's certificates"""
    from dermedge_host.fleet import membership
    from dermedge_host.trust.authority import Authority

    with host_state(args) as (settings, state):
        if args.device:
            enrolment, out = _prepare(args, settings, state)
            if not membership.is_enrolled(state, args.device):
                raise FleetError(f"{args.device} is not enrolled; use `enrol`")
            _certify(args, settings, enrolment, replace=False)
            return _deliver(enrolment, out)
        if not (authority := Authority(state.folder)).exists:
            raise FleetError("this host has no authority of its own; renew its certificate where that came from")
        tell_broker = _broker_writer(args, settings)
        authority.set_up(authority.register.address, authority.register.port)
        tell_broker()
    print("renewed; restart the broker and the host. Devices need no change")


def revoke(args: Args) -> None:
    """cut a device off, and take its contribution out of the next release"""
    from dermedge_host.fleet import membership
    from dermedge_host.trust.authority import Authority

    with host_state(args) as (settings, state):
        if not (authority := Authority(state.folder)).exists:
            membership.revoke(state, args.device)
            return print("the host refuses it, and the next release is without it; also remove it from the broker")
        tell_broker = _broker_writer(args, settings)
        # A restored host may never have heard of a device that it has certified.
        if args.device not in authority.register.valid or membership.is_enrolled(state, args.device):
            membership.revoke(state, args.device)
        authority.revoke(args.device)
        tell_broker()
    print(f"the host refuses it, and the next release is without it. For the broker to refuse it too: {RELOAD}")


def _broker_writer(args: Args, settings: "HostConfig") -> Callable[[], None]:
    """Fails now, before anything has changed, if the broker's files are out of reach."""
    from dermedge_host.trust import mosquitto
    from dermedge_host.trust.authority import Authority

    if not os.access((folder := broker_folder(args)) / mosquitto.CONFIGURATION, os.W_OK):
        raise ConfigError(f"cannot write to the broker's files in {folder}; run this as `init` was, with its --config")
    return partial(mosquitto.write, folder, settings.fleet.name, Authority(settings.state))


def _prepare(args: Args, settings: "HostConfig", state: "HostState") -> "tuple[Enrolment, Path]":
    """An enrolment with what the operator has given, and where it goes."""
    from dermedge.fleet.enrolment import Enrolment, FileKey
    from dermedge_host.trust.authority import Authority

    check_name(args.device)
    out, fleet, authority = args.out or Path(f"{args.device}.enrolment"), settings.fleet, Authority(state.folder)
    if out.exists() or not os.access(out.parent, os.W_OK):
        why = "it exists" if out.exists() else "its folder is missing or not writable"
        raise ConfigError(f"cannot make {out}: {why}; give another --out")
    if bool(args.cert) != bool(args.key) or bool(args.username) != bool(args.password_file):
        raise ConfigError("--cert and --key go together, as do --username and --password-file")
    if authority.exists and (args.cert or args.username):
        raise ConfigError("this host makes its devices' certificates; --cert and --username are for an existing broker")
    if not authority.exists and (fleet.cert_file or fleet.username) and not (args.cert or args.username):
        raise ConfigError("give the device's own --cert and --key, or --username and --password-file, for the broker")
    paths: dict[FileKey, Path | None] = {
        "ca_file": fleet.ca_file,
        "cert_file": args.cert,
        "key_file": args.key,
        "password_file": args.password_file,
    }
    enrolment = Enrolment(
        dermedge_enrolment=1,
        device=args.device,
        fleet=fleet.name,
        broker=authority.register.broker if authority.exists else fleet.broker,
        host_key=state.public_key,
        username=args.username,
        files={key: _text(path) for key, path in paths.items() if path},
    )
    enrolment.check()
    return enrolment, out


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; certificates and keys must be in PEM form") from None


def _certify(args: Args, settings: "HostConfig", enrolment: "Enrolment", replace: bool) -> bool:
    """Add a certificate, if this host makes them. Returns whether the broker's files changed."""
    from dermedge_host.trust.authority import Authority

    if not (authority := Authority(settings.state)).exists:
        return False
    tell_broker = _broker_writer(args, settings) if replace or args.device in authority.register.shut_out else None
    if replace:
        authority.revoke(args.device)
    identity = authority.issue(args.device)
    enrolment.files["ca_file"] = _text(authority.certificate("ca"))
    enrolment.files["cert_file"] = identity.certificate_pem.decode()
    enrolment.files["key_file"] = identity.key_pem.decode()
    if tell_broker:
        tell_broker()
    return bool(tell_broker)


def _deliver(enrolment: "Enrolment", out: Path) -> None:
    write_secret(out, enrolment.encode())
    print(f"{out} holds the keys of {enrolment.device}: carry it over safely, and there run `dermedge join {out.name}`")
