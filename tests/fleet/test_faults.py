"""The fault run of benchmarks/faults.py, with each kind of fault once."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "faults.py"


def test_a_fleet_comes_through_every_kind_of_fault(tmp_path):
    env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin", "TMPDIR": str(tmp_path)}
    tools = [shutil.which(name, path=env["PATH"]) for name in ("ip", "mosquitto", "strace", "unshare")]
    if not all(tools) or not any(Path("/usr/lib").glob("*/faketime")):
        (pytest.fail if env.get("CI") else pytest.skip)("needs iproute2, libfaketime, mosquitto and strace")
    if subprocess.run(["unshare", "--map-root-user", "--mount-proc", "--net", "-pf", "true"]).returncode:
        pytest.skip("cannot make namespaces")
    command = [sys.executable, SCRIPT, "--faults", "0"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["every invariant held"]), result.stderr
