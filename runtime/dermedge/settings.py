"""Reading settings from a TOML file, for the device and the host. Every error names its key."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

import msgspec
from msgspec import Meta

from dermedge.errors import ConfigError
from dermedge.files import write_atomically

SYSTEM_CONFIG = Path("/etc/dermedge/device.toml")

Seconds = Annotated[float, Meta(ge=0, le=86_400)]


class Section(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


def default_state(name: str) -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):  # from systemd
        return Path(given)
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", name)


Settings = TypeVar("Settings", bound=Section)


def load(kind: type[Settings], path: Path | None, overrides: Mapping[str, Any]) -> Settings:
    """Paths in the file are relative to it. `overrides` come from the command line, by dotted key; None is no value."""
    values: dict[str, Any] = {}
    if path:
        try:
            values = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}") from error
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise ConfigError(f"{path}: not valid TOML: {error}") from error
        if isinstance(source := values.get("source"), str) and source and ":" not in source:
            values["source"] = str(path.parent / Path(source).expanduser())
    given = {key: value for key, value in overrides.items() if value is not None}
    for key, value in given.items():
        *sections, name = key.split(".")
        table = values.setdefault(sections[0], {}) if sections else values
        if isinstance(table, dict):
            table[name] = str(value.absolute()) if isinstance(value, Path) else value

    def to_path(_: type, value: Any) -> Path:
        if not isinstance(value, str) or not value:
            raise TypeError("Expected a path in quotes")
        return (path.parent if path else Path()) / Path(value).expanduser()

    try:
        return msgspec.convert(values, kind, dec_hook=to_path)
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        key = key.rstrip("`")
        problem = problem.replace("Object contains unknown field", "unknown key").replace(" | null", "")
        problem = problem.replace("Object missing required field", "missing key")
        problem = re.sub(r"Expected `str` matching regex .*", "not a valid name; see docs/configuration.md", problem)
        if problem.startswith("Invalid enum value"):
            problem = f"{problem.removeprefix('Invalid enum value ')} is none of {', '.join(_choices(kind, key))}"
        origin = "command line" if key in given else path
        raise ConfigError(": ".join(str(part) for part in (origin, key, problem) if part)) from error


def edit(path: Path, changes: Mapping[str, str | Path | None]) -> None:
    """Set values by dotted key, or with None remove them. The file keeps its comments, its owner and its mode."""
    import tomlkit

    before = path.stat() if path.exists() else None
    document = tomlkit.parse(path.read_text(encoding="utf-8-sig") if before else "")
    for key, value in changes.items():
        *sections, name = key.split(".")
        table = document.setdefault(sections[0], {}) if sections else document
        if isinstance(value, Path):
            folder, value = path.parent.resolve(), value.resolve()
            value = str(value.relative_to(folder) if value.is_relative_to(folder) else value)
        if value is None:
            table.pop(name, None)
        else:
            table[name] = value
    write_atomically(path.resolve(), tomlkit.dumps(document).encode())
    if before:
        path.chmod(before.st_mode)
        if os.geteuid() == 0:
            os.chown(path, before.st_uid, before.st_gid)


def _choices(kind: Any, key: str) -> list[str]:
    for name in key.split("."):
        kind = get_type_hints(kind)[name]
    return [word for part in get_args(kind) for word in get_args(part) or [part] if isinstance(word, str)]
