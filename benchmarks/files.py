"""`dermedge classify --fast` as a whole process, beside a plain onnxruntime script.

python benchmarks/files.py BUNDLE PHOTOS [--files N]

PHOTOS is a folder of full-size JPEGs. Those of 600x450 are used as they are; the largest is enlarged to 12 megapixels.
"""

import argparse
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from common import conclude
from daemons import compile_as_pip_does
from dermedge.inference.images import find_images, read_image
from dermedge.tables import table
from peers import export

# The runtime's default threads, and the faster of the two usual decoders.
PEER = """
import pathlib, sys, cv2, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for path in sorted(pathlib.Path(sys.argv[2]).iterdir()):
    frame = cv2.cvtColor(cv2.resize(cv2.imread(str(path)), (224, 224)), cv2.COLOR_BGR2RGB)
    print(path, session.run(None, {"frame": frame[None]})[0].argmax())
"""


def like_a_phone(photo: Path, path: Path) -> Path:
    """With a sensor's noise, without which it would be far quicker to decode than a real one."""
    pixels = np.asarray(Image.open(photo).resize((4000, 3000), Image.Resampling.BICUBIC))
    noise = np.random.default_rng(0).integers(-4, 5, (3000, 4000, 1), np.int16)
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return path


def fill(folder: Path, photos: Sequence[Path], count: int) -> Path:
    folder.mkdir()
    for number, photo in zip(range(count), itertools.cycle(photos)):
        (folder / f"{number}.jpg").symlink_to(photo.resolve())
    return folder


def timed(arguments: Sequence[object], lines: int) -> tuple[float, float]:
    """Seconds by the clock, and of processor time."""
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True).stdout
    assert len(output.splitlines()) == lines
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--files", type=int, default=1000)
    args = parser.parse_args()
    sizes = {photo: Image.open(photo).size for photo in find_images(args.photos)}
    small = [photo for photo, size in sizes.items() if size == (600, 450)]
    ours = ["-m", "dermedge", "classify", "--fast", "--model", args.bundle]
    rows, targets = [("", "kB a file", "dermedge, s", "its CPU, s", "peer, s", "its CPU, s")], []
    compile_as_pip_does()
    with tempfile.TemporaryDirectory() as name:
        stock = export(folder := Path(name), [read_image(small[0])])["FP32"]
        large = [like_a_phone(max(sizes, key=sizes.get), folder / "phone.jpg")]
        for kind, photos, count, turns in (
            ("one image", small, 1, 5),
            ("600x450", small, args.files, 3),
            ("12 megapixels", large, args.files, 1),
        ):
            files = fill(folder / kind, photos, count)
            runs = [[timed([*own, files], count) for own in (ours, ["-c", PEER, stock])] for _ in range(turns)]
            (seconds, _), (peer_seconds, _) = medians = np.median(runs, axis=0).round(2)
            rows.append((kind, round(np.mean([file.stat().st_size for file in files.iterdir()]) / 1000), *medians.flat))
            ratio = (f"{kind}, times the peer's speed", peer_seconds / seconds, ">=", 3)
            targets.append(ratio if count > 1 else (f"{kind}, s", seconds, "<=", 0.6))
    print(table(rows), end="\n\n")
    conclude(*targets)


if __name__ == "__main__":
    main()
