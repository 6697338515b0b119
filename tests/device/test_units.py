import re
import shutil
import subprocess
from pathlib import Path

import pytest

UNITS = Path(__file__).parents[2] / "systemd"

pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")


@pytest.fixture(params=["dermedge", "dermedge with jetson.conf", "dermedge-host"])
def unit(request, tmp_path):
    """A copy whose program lies under tmp_path: systemd-analyze checks that it exists."""
    name, _, addition = request.param.partition(" with ")
    (program := tmp_path / f"opt/{name}/current/bin/{name}").parent.mkdir(parents=True)
    program.touch(mode=0o755)
    path = tmp_path / f"{name}.service"
    path.write_text((UNITS / path.name).read_text().replace("ExecStart=", f"ExecStart={tmp_path}"))
    if addition:
        (folder := tmp_path / f"{name}.service.d").mkdir()
        shutil.copy(UNITS / addition, folder)
    return path


def analyse(*args):
    return subprocess.run(["systemd-analyze", *args], capture_output=True, text=True)


def test_unit_verifies_without_a_warning(unit):
    result = analyse("verify", unit)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_unit_is_sandboxed_and_leaves_devices_in_view(unit):
    report = analyse("security", "--offline=true", unit).stdout
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 3.0
    assert ("Service has no device ACL" in report) == (unit.stem == "dermedge")
    assert ("has access to other software's temporary files" in report) == any(unit.parent.glob("*/jetson.conf"))


def test_kiosk_unit_verifies_without_a_warning(tmp_path):
    """With programs that exist: cage and chromium need not be installed here."""
    path = tmp_path / "dermedge-kiosk.service"
    path.write_text(re.sub(r"(?m)^(ExecStart\w*=\+?)\S+", r"\1/bin/true", (UNITS / path.name).read_text()))
    result = analyse("verify", path)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
