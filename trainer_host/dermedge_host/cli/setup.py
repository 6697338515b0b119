"""Commands that set a host up, and keep its state safe."""

from functools import partial
from pathlib import Path

from dermedge.commands import Args, Command
from dermedge.errors import ConfigError
from dermedge.settings import edit
from dermedge.web.commands import listen_arguments, open_to_network
from dermedge_host.cli.options import broker_folder, check_name, host_settings, host_state, settings_file


def register(command: Command) -> None:
    add = command(init, state=True)
    add("address", metavar="ADDRESS", help="the host name or IP address under which devices reach the broker")
    add("--port", type=int, default=8883, metavar="N", help="the broker's (default 8883)")
    add("--name", metavar="FLEET", help='the name of the fleet in topics (default "default")')
    listen_arguments(command(listen, state=True))
    command(backup, state=True)("file", type=Path, metavar="FILE", help="a new file; it holds the keys, unencrypted")
    command(restore, state=True)("file", type=Path, metavar="FILE")


def init(args: Args) -> None:
    """make the fleet's keys, the broker's configuration and the host's settings; keys that exist are kept"""
    from dermedge import certificates
    from dermedge.clock import wrong_clock
    from dermedge_host.trust import mosquitto
    from dermedge_host.trust.authority import Authority

    certificates.general_name(args.address)
    if not 0 < args.port < 65_536:
        raise ConfigError(f"--port must be from 1 to 65535, not {args.port}")
    if args.name is not None:
        check_name(args.name)
    if why := wrong_clock():
        raise ConfigError(f"{why}; certificates made now would be of no use")
    path = settings_file(args)
    if args.config and not path.exists():
        edit(path, {})
    with host_state(args, create=True) as (settings, state):
        authority, fleet = Authority(state.folder), args.name or settings.fleet.name
        if not authority.exists and (settings.fleet.cert_file or settings.fleet.username):
            raise ConfigError(f"{path} has credentials for an existing broker, which needs no `init`; see docs/host.md")
        authority.set_up(args.address, args.port)
        own = {"ca_file": authority.certificate("ca"), "cert_file": authority.certificate("host")}
        values = {"broker": authority.register.broker, "name": fleet, **own, "key_file": authority.key("host")}
        edit(path, {"state": state.folder, **{f"fleet.{key}": value for key, value in values.items()}})
        mosquitto.write(folder := broker_folder(args), fleet, authority)
        print(f"the host's keys are in {state.folder}, with host_key {state.public_key}; its settings are {path}")
    print(f"start the broker with `mosquitto -c {folder / mosquitto.CONFIGURATION}`, and the host with `serve`")


def listen(args: Args) -> None:
    """open the fleet page to other machines, with a password and TLS"""
    with host_state(args) as (settings, _):
        open_to_network(args, settings_file(args), settings.web, settings.state)


def backup(args: Args) -> None:
    """copy the host's keys and database into one file; it may be running"""
    from dermedge.store.backup import back_up
    from dermedge_host.trust.backup import HOST

    back_up(folder := host_settings(args).state, HOST, args.file)
    print(f"{args.file} holds {folder}, with the keys, unencrypted")


def restore(args: Args) -> None:
    """put a backup in place of the host's state, which is kept"""
    from dermedge.store import backup as backups
    from dermedge_host.trust.authority import Authority
    from dermedge_host.trust.backup import HOST, prepare

    folder = host_settings(args).state
    kept = backups.restore(args.file, folder, HOST, partial(prepare, folder))
    print(f"restored into {folder}" + (f"; what was there is in {kept}" if kept else ""))
    if (authority := Authority(folder)).exists:
        print(f"on a new machine, now run `init {authority.register.address} --port {authority.register.port}`")
    print("repeat each `enrol`, `revoke`, `forget` and `publish` made since the backup")
