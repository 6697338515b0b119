"""Times a bundle on this machine's GPU, with and without the CUDA graph, and on onnxruntime beside it.

Each time is that of a whole engine call on resized frames: the trip to the engine's process and the copies count.
"""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dermedge.bundle import Bundle, Member
from dermedge.errors import DermedgeError
from dermedge.inference.embedder import Engine
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge.inference.tensorrt.engine import open_engine, probe

WARM_UP, RUNS = 50, 500


def report(title: str, engine: Engine, members: Sequence[Member]) -> None:
    for kind, used in (("fast", members[:1]), ("ensemble", members)):
        inputs, times = [member.test_input for member in used], []
        for _ in range(WARM_UP + RUNS):
            start = time.perf_counter()
            outputs = engine.run(inputs)
            times.append(1000 * (time.perf_counter() - start))
        error = max(
            np.linalg.norm(output - member.test_output) / np.linalg.norm(member.test_output)
            for member, output in zip(used, outputs, strict=True)
        )
        median, slow = np.percentile(times[WARM_UP:], [50, 99])
        print(f"{title:30} {kind:9} median {median:6.2f} ms, p99 {slow:6.2f} ms, self-test error {error:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    members = Bundle.read(parser.parse_args().bundle).members
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    print(probe())
    with tempfile.TemporaryDirectory() as state:
        for cuda_graph in (True, False):
            start = time.perf_counter()
            with open_engine(members, Path(state), cuda_graph=cuda_graph) as engine:
                print(f"{'built' if cuda_graph else 'loaded from the cache'} in {time.perf_counter() - start:.1f} s")
                report(f"{engine.name}, {'one' if cuda_graph else 'no'} CUDA graph", engine, members)
    report("onnxruntime, 1 thread", OnnxEngine([member.graph for member in members]), members)


if __name__ == "__main__":
    try:
        main()
    except DermedgeError as error:
        sys.exit(str(error))
