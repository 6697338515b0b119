"""Clustering in a child process, so that the daemon never carries scikit-learn's memory."""

import io
import os
import subprocess
import sys

import numpy as np

from dermedge import heap
from dermedge.arrays import Array
from dermedge.errors import DermedgeError
from dermedge.learning.discovery import partition

TIMEOUT_SECONDS = 100


def partition_in_child(rows: Array) -> Array:
    buffer = io.BytesIO()
    np.save(buffer, rows)
    command, environment = [sys.executable, "-m", __name__], os.environ | {"OMP_NUM_THREADS": "1"}
    heap.trim()  # the child needs the room
    try:
        child = subprocess.run(
            command, input=buffer.getvalue(), capture_output=True, timeout=TIMEOUT_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        raise DermedgeError(f"clustering took over {TIMEOUT_SECONDS} s") from None
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DermedgeError(f"clustering failed: {cause or child.returncode}")
    return np.frombuffer(child.stdout, np.uint8)


if __name__ == "__main__":
    os.nice(10)
    sys.stdout.buffer.write(partition(np.load(io.BytesIO(sys.stdin.buffer.read()))).astype(np.uint8).tobytes())
