import os
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import settings

from dermedge.bundle import Bundle
from dermedge.config import Config
from dermedge.daemon import Daemon
from dermedge.files import locked
from dermedge.learning.screening import Scope
from dermedge.store.cases import open_database
from support import BENIGN, RunningDaemon, run, write_classes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def modality_bundle_file(tmp_path_factory):
    """Trained by the real command, from the real pretrained weights, on synthetic images.

    DERMEDGE_TEST_BUNDLE names a file to keep it in, so that it can be reused where the host is not installed.
    """
    path = Path(os.environ.get("DERMEDGE_TEST_BUNDLE") or tmp_path_factory.mktemp("bundle") / "test.bundle")
    with locked(path.with_suffix(".lock")):  # pytest's workers may all ask at once
        if path.exists():
            return path
        images = write_classes(path.with_suffix(".images"), each=30)
        modalities = write_classes(
            path.with_suffix(".modalities"), each=12, first_seed=50, patterns=["report", "tiles"]
        )
        write_classes(modalities / "dermoscopic", each=10, first_seed=50)
        benign = [f"--benign={name}" for name in BENIGN]
        result = run("dermedge_host", "train", images, "--out", path, "--modality", modalities, *benign)
        assert result.returncode == 0, result.stderr
    return path


@pytest.fixture(scope="session")
def bundle_file(modality_bundle_file, tmp_path_factory):
    """The same without its modality head, as most bundles are."""
    whole, path = Bundle.read(modality_bundle_file), tmp_path_factory.mktemp("bundle") / "plain.bundle"
    replace(whole, scope=Scope(whole.scope.max_distance)).write(path)
    data = Path(f"{modality_bundle_file}.validation.csv").read_text().splitlines()
    Path(f"{path}.validation.csv").write_text(
        "\n".join([data[0], *(f"{modality_bundle_file.parent}/{row}" for row in data[1:])])
    )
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
