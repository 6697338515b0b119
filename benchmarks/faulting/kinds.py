"""The faults. Each undoes itself, and returns whether it demonstrably took effect; one that did not is tried again."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from http.client import HTTPConnection, HTTPException

from faulting import checks
from faulting.rig import within

PATIENCE_SECONDS = 10
HOT_JOURNAL = bytes.fromhex("d9d505f920a163d7")  # SQLite writes this just before it changes the database file


@contextmanager
def life(process):
    """Whoever dies inside is examined, and started again."""
    with process.locks["life"]:
        checks.require(not process.dead, f"{process.name} has stopped by itself")
        yield
        if process.dead:
            checks.require(process.child.returncode == -signal.SIGKILL, f"{process.name} has stopped by itself")
            if hasattr(process, "journal") and process.journal.exists():
                with process.remains() as db:
                    checks.stored_release_is_whole(process.name, db)
            process.start()


def kill(process, rng):
    with life(process):
        time.sleep(rng.uniform(0, 1))
        process.kill()
    return True


def kill_mid_commit(node, rng):
    """At one of the writes into the database file."""
    inject = f"inject=pwrite64:signal=KILL:when={rng.randint(2, 4)}"
    with life(node):
        if not within(PATIENCE_SECONDS, lambda: clock_of(node)):
            return False
        command = ["strace", "-f", "-p", str(node.child.pid), "-P", node.database, "-e", "pwrite64", "-e", inject]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as tracer:
            within(PATIENCE_SECONDS, lambda: tracer.poll() is not None)
            node.kill()
        return node.journal.read_bytes().startswith(HOT_JOURNAL)


def trip(node, pattern, after, cause=lambda: None, patience=PATIENCE_SECONDS):
    node.orders.write_text(json.dumps([pattern, after]))
    cause()
    within(patience, lambda: node.dead)
    try:
        node.orders.unlink()
    except FileNotFoundError:
        node.child.wait()
        return True
    return False


def kill_mid_download(device, rng):
    with life(device):
        if not trip(device, "INTO parts", rng.randint(2, 4)):
            return False
        with device.remains() as db:
            return checks.is_downloading(db)


def kill_mid_graph(rig, device, rng):
    """New trunks are published, and the device dies with some chunks of their graph."""
    with rig.publishing, life(device):
        if not trip(device, r"INTO parts .*'\w{64}\+", rng.randint(2, 12), rig.publish, 6 * PATIENCE_SECONDS):
            return False
        with device.remains() as db:
            return bool(db.execute("SELECT 1 FROM parts WHERE digest GLOB '*+*'").fetchall())


def kill_mid_swap(device, rng):
    """From the write that names the new release, to just after its commit and before the swap in memory."""
    with life(device):
        return trip(device, r"INTO state .*\('release',", rng.randint(1, 8))


def kill_mid_release(host, rng):
    with life(host):
        return trip(host, "INTO releases", rng.randint(1, 20))


def lose_broker_state(rig, rng):
    with life(rig.broker):
        had = within(PATIENCE_SECONDS, rig.broker_state.exists)
        rig.broker.kill()
        rig.broker_state.unlink(missing_ok=True)
    return had


@contextmanager
def link_of(node):
    with node.locks["link"]:
        within(PATIENCE_SECONDS, lambda: node.link.connected)
        yield node.link


def duplicate(node, rng):
    with link_of(node) as link:
        return link.repeat(rng) > 0


def reorder(node, rng):
    with link_of(node) as link:
        link.hold()
        wanted = rng.randint(2, 5)
        within(PATIENCE_SECONDS / 3, lambda: link.held >= wanted)
        return link.release() > 1


def cut_link(node, rng):
    """With a reset that both ends notice, or with silence first."""
    with link_of(node) as link:
        was, link.mode = link.connected, rng.choice(["closed", "silent"])
        if link.mode == "closed":
            link.reset()
        time.sleep(rng.uniform(0.5, 2))
        link.reset()
        link.mode = "open"
        return was


def fill_disk(node, rng):
    with node.locks["disk"], (filler := node.disk / "filler").open("wb") as file:
        with suppress(OSError):  # the process has just taken some
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(node.disk).free)
        full = not shutil.disk_usage(node.disk).free
        time.sleep(rng.uniform(1, 3))
        filler.unlink()
        return full


def jump_clock(node, rng):
    """By an hour to thirty years, either way. The clock stays wrong."""
    offset = rng.choice([-1, 1]) * round(3600 * (30 * 365 * 24) ** rng.random())
    with node.locks["clock"]:
        (draft := node.clock.with_suffix(".new")).write_text(f"{offset:+d}")
        draft.replace(node.clock)
        return within(PATIENCE_SECONDS, lambda: abs(clock_of(node) - time.time() - offset) < 60)


def clock_of(node):
    """The time that it puts on its HTTP responses; 0 while it gives none."""
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", node.port, timeout=10)) as connection:
        connection.request("GET", "/healthz")
        return parsedate_to_datetime(connection.getresponse().headers["Date"]).timestamp()
    return 0


# How often each comes, and how it is made.
KINDS = {
    "device killed": (10, lambda rig, rng: kill(rng.choice(rig.devices), rng)),
    "device killed mid-download": (6, lambda rig, rng: kill_mid_download(rng.choice(rig.devices), rng)),
    "new trunks, device killed mid-graph": (2, lambda rig, rng: kill_mid_graph(rig, rng.choice(rig.devices), rng)),
    "device killed mid-swap": (6, lambda rig, rng: kill_mid_swap(rng.choice(rig.devices), rng)),
    "device killed mid-commit": (6, lambda rig, rng: kill_mid_commit(rng.choice(rig.devices), rng)),
    "host killed": (3, lambda rig, rng: kill(rig.host, rng)),
    "host killed mid-release": (3, lambda rig, rng: kill_mid_release(rig.host, rng)),
    "host killed mid-commit": (3, lambda rig, rng: kill_mid_commit(rig.host, rng)),
    "broker killed": (3, lambda rig, rng: kill(rig.broker, rng)),
    "broker killed, its state lost": (3, lose_broker_state),
    "messages duplicated": (15, lambda rig, rng: duplicate(rng.choice(rig.nodes), rng)),
    "messages reordered": (10, lambda rig, rng: reorder(rng.choice(rig.nodes), rng)),
    "link cut": (10, lambda rig, rng: cut_link(rng.choice(rig.nodes), rng)),
    "device's disk full": (8, lambda rig, rng: fill_disk(rng.choice(rig.devices), rng)),
    "host's disk full": (2, lambda rig, rng: fill_disk(rig.host, rng)),
    "clock jump": (10, lambda rig, rng: jump_clock(rng.choice(rig.nodes), rng)),
}
