"""Run a bundle's self-test on aarch64 onnxruntime, under qemu-user, as each board's processor.

Needs uv, and Debian's qemu-user and mmdebstrap. It unpacks Debian 12's arm64 Python into a folder, adds the wheels that
the installer would choose on Raspberry Pi OS Bookworm, and compares the verdicts there with this machine's.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from aarch64_wheels import CHECKOUT, SYSTEMS, UV, resolve
from dermedge.tables import table

PROCESSORS = {  # the board, and the part number and features that its kernel lists
    "cortex-a72": ("Pi 4", 0xD08, "fp asimd crc32 cpuid"),
    "cortex-a76": ("Pi 5", 0xD0B, "fp asimd crc32 atomics fphp asimdhp cpuid asimdrdm asimddp"),
}
TOLERANCE = 1e-3  # on a probability
MEASURE = """
import json, pathlib, platform, sys
sys.path[:0] = sys.argv[2:]
import dermedge, numpy, onnxruntime
from dermedge.bundle import Bundle
from dermedge.capture.synthetic import PATTERNS, draw_lesion
bundle = Bundle.read(pathlib.Path(sys.argv[1]))
classifier = dermedge.Classifier.load(bundle)  # fails unless the self-test passes
outputs = classifier.embedder.engine.run([member.test_input for member in bundle.members])
norm = numpy.linalg.norm
errors = [float(norm(got - m.test_output) / norm(m.test_output)) for got, m in zip(outputs, bundle.members)]
verdicts = [classifier.classify(draw_lesion(pattern, numpy.random.default_rng(0))) for pattern in PATTERNS]
print(json.dumps({
    "machine": platform.machine(), "onnxruntime": onnxruntime.__version__, "numpy": numpy.__version__,
    "error": max(errors), "probabilities": [p for verdict in verdicts for p in verdict.probabilities.values()],
}))
"""


def prepare(folder: Path) -> None:
    board, python, glibc, numpy = SYSTEMS["Pi 4 and 5, Bookworm"]
    if not (pins := resolve(board, python, glibc, numpy)):
        sys.exit("the dependencies do not resolve")
    unpack = ["mmdebstrap", "--quiet", "--variant=extract", "--arch=arm64", "--include=python3,libstdc++6"]
    subprocess.run([*unpack, "bookworm", folder / "system"], check=True)
    install = [*UV, "pip", "install", "--quiet", "--target", folder / "wheels"]
    target = ["--python-version", python, "--python-platform", f"aarch64-manylinux_{glibc}", "--only-binary=:all:"]
    subprocess.run([*install, *target, *map("==".join, pins.items())], check=True)


def describe_processor(system: Path, part: int, features: str) -> None:
    """qemu 7 shows a program this machine's /proc/cpuinfo, and onnxruntime crashes on that of an x86."""
    facts = f"Features\t: {features}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
    facts += f"CPU part\t: {part:#x}\nCPU revision\t: 0\n\n"
    (system / "proc").mkdir(exist_ok=True)
    (system / "proc/cpuinfo").write_text("".join(f"processor\t: {n}\n{facts}" for n in range(os.cpu_count())))


def measure(python: list[str | Path], bundle: Path, *paths: Path) -> dict:
    command = [*python, "-IBc", MEASURE, bundle, CHECKOUT / "runtime", *paths]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    bundle = parser.parse_args().bundle
    if missing := [tool for tool in ("qemu-aarch64", "mmdebstrap") if not shutil.which(tool)]:
        parser.error(f"cannot find {' and '.join(missing)}: apt-get install qemu-user mmdebstrap")
    native, rows, gaps = measure([sys.executable], bundle), [], []
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name))
        for processor, (board, *facts) in PROCESSORS.items():
            describe_processor(folder / "system", *facts)
            python = ["qemu-aarch64", "-cpu", processor, "-L", folder / "system", folder / "system/usr/bin/python3"]
            found = measure(python, bundle, folder / "wheels")
            gaps.append(max(abs(a - b) for a, b in zip(found["probabilities"], native["probabilities"], strict=True)))
            versions = found["machine"], found["onnxruntime"], found["numpy"]
            rows.append((f"{processor} ({board})", *versions, f"{found['error']:.1e}", f"{gaps[-1]:.1e}"))
    print(
        table([("processor", "machine", "onnxruntime", "numpy", "self-test error", "largest probability gap"), *rows])
    )
    sys.exit(max(gaps) > TOLERANCE)


if __name__ == "__main__":
    main()
