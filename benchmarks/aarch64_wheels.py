"""Check that the device's dependencies resolve to aarch64 wheels on each supported system. Needs uv.

It resolves under the installer's own constraints. With uv, unlike pip, markers are judged for the target.
"""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from dermedge.boards import BOARDS
from dermedge.tables import table

CHECKOUT = Path(__file__).resolve().parent.parent
UV = (sys.executable, "-m", "uv", "--no-python-downloads")
SHOWN = ("numpy", "onnxruntime", "pillow", "onnx", "cuda-python")
SYSTEMS = {  # the board, and the system's Python, glibc and NumPy
    "Pi 4 and 5, Bookworm": ("pi4", "3.11", "2_36", "1.24.2"),
    "Pi 4 and 5, Trixie": ("pi5", "3.13", "2_40", "2.2.4"),  # it has 2.41; uv knows up to 2.40
    "Orin, JetPack 6": ("jetpack6", "3.10", "2_35", "1.21.5"),
    "Orin, JetPack 7": ("jetpack7", "3.12", "2_39", "1.26.4"),
}


def resolve(name: str, python: str, glibc: str, numpy: str) -> dict[str, str]:
    """The version of every package; empty, after uv has said why, if there is no solution."""
    board, constraints = BOARDS[name], runpy.run_path(str(CHECKOUT / "systemd/install.py"))["constraints"]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as limits:
        print(*constraints(board, numpy), sep="\n", file=limits, flush=True)
        command = [*UV, "pip", "compile", "pyproject.toml", "--constraint", limits.name]
        command += ["--python-version", python, "--python-platform", f"aarch64-manylinux_{glibc}"]
        command += ["--only-binary=:all:", "--no-header", "--no-annotate", *(["--extra=jetson"] if board.cuda else [])]
        result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    if result.returncode:
        print(result.stderr, file=sys.stderr)
    return dict(line.split("==") for line in result.stdout.split())


def main() -> None:
    found = {system: resolve(*facts) for system, facts in SYSTEMS.items()}
    rows = [(system, SYSTEMS[system][1], len(own) or "FAILED", *map(own.get, SHOWN)) for system, own in found.items()]
    print(table([("system", "python", "wheels", *SHOWN), *rows]))
    sys.exit(not all(found.values()))


if __name__ == "__main__":
    main()
