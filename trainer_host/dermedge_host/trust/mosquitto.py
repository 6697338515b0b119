"""Mosquitto's configuration for a fleet. All of it follows from the authority, and is written anew at each change."""

import os
import pwd
from contextlib import suppress
from pathlib import Path

from dermedge.files import hand_over, locked, write_secret
from dermedge.fleet.link import is_loopback
from dermedge.fleet.messages import Topics
from dermedge_host.trust.authority import HOST_NAME, MONITOR_NAME, Authority, Register

CONFIGURATION = "mosquitto.conf"
_NOTICE = "# Written by dermedge-host, which will overwrite it."


def configuration(folder: Path, register: Register, user: str) -> str:
    only = ("::1" if register.address == "::1" else "127.0.0.1") if is_loopback(register.address) else ""
    return f"""{_NOTICE}
user {user}
listener {register.port} {only}
cafile {folder}/ca.crt
certfile {folder}/broker.crt
keyfile {folder}/broker.key
crlfile {folder}/revoked.crl

# A client is whoever its certificate says, and cannot take over another's connection.
allow_anonymous false
require_certificate true
use_identity_as_username true
use_username_as_clientid true
acl_file {folder}/dermedge.acl
max_packet_size 2000000
"""


def access_rules(fleet: str, register: Register) -> str:
    topics = Topics(fleet)
    # The revocation list stops only new connections; a rule also silences one that is open.
    shut_out = "".join(f"\nuser {device}\ntopic deny #\n" for device in register.shut_out)
    return f"""{_NOTICE}
pattern read {topics.release}
pattern read {topics.down("%u", "+")}
pattern write {topics.up("%u", "+")}

user {HOST_NAME}
topic write {topics.release}
topic write {topics.down("+", "+")}
topic read {topics.up("+", "+")}

user {MONITOR_NAME}
topic read {topics.up("+", "status")}
topic read {topics.up("+", "verdict")}
{shut_out}"""


def write(folder: Path, fleet: str, authority: Authority) -> None:
    folder = folder.resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(folder / "lock"):  # of two revocations at once, the later list must be written last
        register, user = authority.register, _broker_user(folder)
        files = {
            "ca.crt": authority.certificate("ca").read_bytes(),
            "broker.crt": authority.certificate("broker").read_bytes(),
            "broker.key": authority.key("broker").read_bytes(),
            "revoked.crl": authority.revocation_list(),
            "dermedge.acl": access_rules(fleet, register).encode(),
            CONFIGURATION: configuration(folder, register, user.pw_name).encode(),
        }
        for name, data in files.items():
            write_secret(folder / name, data)
        os.chown(folder, user.pw_uid, -1)
        hand_over(folder, folder)


def _broker_user(folder: Path) -> pwd.struct_passwd:
    """Started by root, Mosquitto reads its files as another user: its own, unless that one cannot get to them."""
    if os.geteuid() == 0 and all(parent.stat().st_mode & 0o001 for parent in folder.parents):
        with suppress(KeyError):
            return pwd.getpwnam("mosquitto")
    return pwd.getpwuid(os.geteuid())
