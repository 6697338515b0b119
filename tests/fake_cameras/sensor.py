"""An absent camera, steered by files in the folder $CAMERA_RIG, where it also notes what is done to it."""

import json
import os
import time
from pathlib import Path

import numpy as np

RIG = Path(os.environ["CAMERA_RIG"])


def note(**facts):
    with (RIG / "notes").open("a") as file:
        print(json.dumps(facts), file=file)


def expose():
    """The next RGB frame of the scene, which is a stack of frames that repeats."""
    while (RIG / "hang").exists():
        time.sleep(0.02)
    expose.count += 1
    scene = np.load(RIG / "scene.npy")
    return scene[expose.count % len(scene)]


expose.count = 0
