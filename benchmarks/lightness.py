"""Every benchmark of speed and footprint in turn, and all their targets as one table. Run nothing beside it.

Usage: python benchmarks/lightness.py BUNDLE DATA
"""

import subprocess
import sys
from pathlib import Path

bundle, data = sys.argv[1], Path(sys.argv[2])
photos = data / "fullres"
SCRIPTS = {
    "speed": [photos],
    "files": [photos],
    "footprint": [data / "ham10000/fleet.csv"],
    "growth": [min(photos.glob("*.jpg"))],
    "console": [],
}

rows, failed = [], False
for name, arguments in SCRIPTS.items():
    script = Path(__file__).with_name(f"{name}.py")
    result = subprocess.run([sys.executable, script, bundle, *arguments], stdout=subprocess.PIPE, text=True)
    print(f"# {name}\n{result.stdout}", flush=True)
    own = [line for line in result.stdout.splitlines() if line.endswith((" met", " MISSED"))]
    rows += [f"{name:11}{line}" for line in own or ["did not finish"]]
    failed |= bool(result.returncode)
print("# all targets", *rows, sep="\n")
sys.exit(failed)
