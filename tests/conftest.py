import os
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from hypothesis import settings

from dermedge.bundle import Bundle
from dermedge.config import Config
from dermedge.daemon import Daemon
from dermedge.store.cases import open_database
from support import BENIGN, RunningDaemon, run, write_classes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def bundle_file(tmp_path_factory):
    """Trained by the real command, from the real pretrained weights, on synthetic lesions.

    DERMEDGE_TEST_BUNDLE names a file to keep it in, so that it can be reused where the host is not installed.
    """
    path = Path(os.environ.get("DERMEDGE_TEST_BUNDLE") or tmp_path_factory.mktemp("bundle") / "test.bundle")
    if not path.exists():
        images = write_classes(path.with_suffix(".images"), each=30)
        result = run("dermedge_host", "train", images, "--out", path, *(f"--benign={name}" for name in BENIGN))
        assert result.returncode == 0, result.stderr
    return path


@pytest.fixture(scope="session")
def bundle(bundle_file):
    return Bundle.read(bundle_file)


@pytest.fixture
def make_daemon(tmp_path, bundle_file):
    """A Daemon in this process, with no loop running. Asking for a name again is a restart."""
    with ExitStack() as stack:

        def make(name="device", **settings):
            config = Config(**{"model": bundle_file, "state": tmp_path / name, **settings})
            return Daemon(config, stack.enter_context(closing(open_database(config.state))))

        yield make


@pytest.fixture
def start_daemon(tmp_path):
    """`dermedge run` as a process, with TOML `settings`."""
    with ExitStack() as stack:

        def start(*args, name="daemon", **options):
            daemon = RunningDaemon(tmp_path / name, *args, **options)
            stack.callback(daemon.kill)
            return daemon

        yield start
