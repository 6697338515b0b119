from pathlib import Path

import pytest

from dermedge.config import Config
from dermedge.errors import ConfigError
from dermedge.fleet.config import BrokerConfig
from dermedge.fleet.link import Link
from dermedge.settings import load

KEY = "ab" * 32


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("prot = 1", "unknown key `prot`"),
        ('port = "80"', "port: Expected `int`"),
        ("port = 70000", "port: Expected `int` <= 65535"),
        ("model = 3", "model: Expected a path"),
        ("[privacy]\ngroup_size = 1", "privacy.group_size"),
        ("[learning]\ndelay_seconds = nan", "learning.delay_seconds"),
        ("[learning]\nmemroy = 5", "learning: unknown key `memroy`"),
        ("[fleet]", "fleet: missing key `host_key`"),
        ('[fleet]\nhost_key = "abc"', "host_key"),
        (f'[fleet]\nhost_key = "{KEY}"\ndevice = "a/#"', "fleet.device"),
        ('[learning]\nstrategy = "EWC"', "learning.strategy: 'EWC' is none of default, naive, ewc"),
        ('[camera]\nexposure = "locked"', "none of auto, lock$"),
        ("port = ", "line 1"),
    ],
)
def test_errors_name_the_key(tmp_path, text, names):
    (tmp_path / "c.toml").write_text(text + "\n")
    with pytest.raises(ConfigError, match=names):
        load(Config, tmp_path / "c.toml", {})


def test_a_file_from_notepad_reads_with_paths_relative_to_it(tmp_path):
    text = f'\ufeffmodel = "m.bundle"\r\nsource = "in"\r\nstate = "s"\r\n[fleet]\r\nhost_key = "{KEY.upper()}"\r\n'
    (tmp_path / "c.toml").write_bytes(text.encode())
    config = load(Config, tmp_path / "c.toml", {"state": Path("here"), "port": None})
    assert (config.model, config.source) == (tmp_path / "m.bundle", str(tmp_path / "in"))
    assert (config.state, config.fleet.host_key) == (Path.cwd() / "here", KEY)


@pytest.mark.parametrize(
    ("broker", "cause"),
    [
        ("mqtt://broker.invalid", "only on loopback"),
        ("127.0.0.1", "expected"),
        ("mqtt://u:secret@127.0.0.1", "expected"),
    ],
)
def test_a_wrong_broker_is_refused_before_any_connection(broker, cause):
    with pytest.raises(ConfigError, match=f"fleet.broker.*{cause}") as refusal:
        Link(BrokerConfig(broker=broker), [])
    assert "secret" not in str(refusal.value)
