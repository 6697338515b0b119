"""How a test steers and watches the fakes in a child process: through files in the folder that FAKE_GPU names."""

import os
import time
from pathlib import Path


def fault(name):
    """The text of the file `name`, or True if it is empty."""
    try:
        return Path(os.environ["FAKE_GPU"], name).read_text() or True
    except FileNotFoundError:
        return None


def hang_while(name):
    while fault(name):
        time.sleep(0.02)


def record(event, detail=""):
    with Path(os.environ["FAKE_GPU"], "events").open("a") as file:
        file.write(f"{event} {detail}\n")
