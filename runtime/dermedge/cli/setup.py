"""Commands that set a device up, and that keep its state safe."""

from contextlib import closing
from pathlib import Path

from dermedge.commands import Args, Command
from dermedge.config import Config
from dermedge.errors import ConfigError
from dermedge.files import hand_over
from dermedge.settings import SYSTEM_CONFIG, load
from dermedge.web.commands import ask, listen_arguments, open_to_network

LOCAL_CONFIG = Path("device.toml")


def register(command: Command) -> None:
    adds = {work: command(work, daemon=False, json=False) for work in (join, listen, pin, backup, restore)}
    for work, add in adds.items():
        about = f"the device's TOML settings (default {SYSTEM_CONFIG} if there is one, else {LOCAL_CONFIG})"
        add("--config", type=Path, metavar="FILE", help=about)
        if work in (pin, backup, restore):
            add("--state", type=Path, metavar="DIR", help="instead of the one in the settings")
    adds[join]("file", type=Path, metavar="FILE", help="from `dermedge-host enrol` or `renew`")
    adds[join]("--replace", action="store_true", help="though the device is in a fleet under another name")
    listen_arguments(adds[listen])
    adds[pin]("--remove", action="store_true", help="never lock")
    adds[backup]("file", type=Path, metavar="FILE", help="a new file; it holds patients' images, unencrypted")
    adds[restore]("file", type=Path, metavar="FILE")


def join(args: Args) -> None:
    """join a fleet, or renew this device's certificate"""
    from dermedge import certificates
    from dermedge.fleet.enrolment import Enrolment

    enrolment, (path, config) = Enrolment.read(args.file), _settings(args, create=True)
    was = config.fleet and (config.fleet.name, config.fleet.device or enrolment.device)
    if was != (enrolment.fleet, enrolment.device):
        if "signing_key_file" not in enrolment.files:
            raise ConfigError(f"that only renews {enrolment.device}, and {path} is not that device's")
        if was and not args.replace:
            raise ConfigError(f"this is {was[1]} of fleet {was[0]}; to make it {enrolment.device}, add --replace")
    enrolment.install(path, config)
    print(f"{path} is now for {enrolment.device} of fleet {enrolment.fleet}, at {enrolment.broker}")
    print(f"delete {args.file}, which holds this device's keys, and {_restart(path)}")
    fleet = load(Config, path, {}).fleet
    if (
        fleet
        and fleet.cert_file
        and (why := certificates.untimely(certificates.read(fleet.cert_file), "its certificate"))
    ):
        print(f"it cannot connect yet: {why}")


def listen(args: Args) -> None:
    """open the console to other machines, with a password and TLS"""
    path, config = _settings(args, create=True)
    open_to_network(args, path, config.web, config.state)


def pin(args: Args) -> None:
    """set the PIN that unlocks the console after it has been idle"""
    from dermedge.web.credentials import Credentials

    _, config = _settings(args)
    if not config.state.is_dir():
        raise ConfigError(f"{config.state} holds no device; give its --state or --config")
    if args.remove:
        Credentials(config.state).remove("pin")
        return print(f"the console of {config.state} no longer locks")
    Credentials(config.state).set("pin", ask("PIN"))
    hand_over(config.state, config.state)
    print(f"the console of {config.state} locks after {config.web.lock_seconds:g} idle seconds")


def backup(args: Args) -> None:
    """copy the cases and all else that the device has stored into one file; it may be running"""
    from dermedge.store import backup as backups

    _, config = _settings(args)
    backups.back_up(config.state, backups.DEVICE, args.file)
    print(f"{args.file} holds {config.state}, unencrypted")


def restore(args: Args) -> None:
    """put a backup in place of the device's state, which is kept"""
    from dermedge import private_sums
    from dermedge.store import backup as backups
    from dermedge.store.cases import open_database

    def mark(staged: Path) -> None:
        with closing(open_database(staged)) as db:
            db.set(restored=True)
            private_sums.forfeit(db, config.privacy)
            backups.skip_numbers(db, config.state / backups.DEVICE.database)

    _, config = _settings(args)
    kept = backups.restore(args.file, config.state, backups.DEVICE, mark)
    print(f"restored into {config.state}")
    if kept:
        print(f"what was there is in {kept}; erasures do not reach it, so delete it once all is well")


def _settings(args: Args, create: bool = False) -> tuple[Path, Config]:
    state = vars(args).get("state")
    path = args.config or (SYSTEM_CONFIG if SYSTEM_CONFIG.exists() else LOCAL_CONFIG)
    needed = path.exists() or (args.config and not create)
    return path, load(Config, path if needed else None, {"state": state})


def _restart(path: Path) -> str:
    service = "sudo systemctl enable dermedge && sudo systemctl restart dermedge"
    return f"run `{service if path == SYSTEM_CONFIG else f'dermedge run --config {path}'}`"
