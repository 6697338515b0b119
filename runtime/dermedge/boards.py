"""The supported boards, and which one this is. The installer reads this before any dependency is installed."""

import re
from pathlib import Path
from typing import NamedTuple


class Board(NamedTuple):
    name: str  # also that of its profile in device_config/
    packages: dict[str, str]  # Python modules that must come from the system, and the apt package of each
    cuda: str | None = None  # the oldest CUDA that it has beside a TensorRT that we can use


_USB = {"cv2": "python3-opencv", "evdev": "python3-evdev"}
_PI = {**_USB, "picamera2": "python3-picamera2"}
# Only JetPack's own OpenCV is known to come with the GStreamer support that CSI cameras need.
_JETSON = {**_USB, "cv2": "libopencv-python", "tensorrt": "python3-libnvinfer"}

BOARDS = {
    board.name: board
    for board in (
        Board("pi4", _PI),
        Board("pi5", _PI),
        Board("jetpack6", _JETSON, cuda="12.6"),
        Board("jetpack7", _JETSON, cuda="13.0"),
        Board("generic", _USB),
    )
}


def detect(root: Path = Path("/")) -> Board:
    """`generic` for any other machine, a Jetson on JetPack 5 among them."""
    if (release := re.match(r"# R(\d+)", _read(root / "etc/nv_tegra_release"))) and int(release[1]) >= 36:
        return BOARDS["jetpack6" if release[1] == "36" else "jetpack7"]
    if model := re.match(r"Raspberry Pi (?:Compute Module )?([45])", _read(root / "proc/device-tree/model")):
        return BOARDS[f"pi{model[1]}"]
    return BOARDS["generic"]


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.is_file() else ""
