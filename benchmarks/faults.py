"""Faults on a real fleet, while labels, corrections and erasures go on: python benchmarks/faults.py

Needs Linux with user namespaces, mosquitto, iproute2, strace and libfaketime. The seed fixes the faults, their
targets and the images; the scheduler decides the rest.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dermedge.console.client import DaemonError
from dermedge.tables import table
from faulting import checks, toy
from faulting.clinic import Clinic
from faulting.kinds import KINDS, clock_of
from faulting.rig import WITNESS, Rig, within

AT_ONCE = 4
STORM = 100  # faults; then all work stops, and the fleet must come right with no new label to nudge it
TRIES = 20
CALM_SECONDS = 180
INSIDE = "DERMEDGE_FAULTS_NAMESPACE"


def schedule(rng, count):
    """Every kind comes at least once."""
    weights = [weight for weight, _ in KINDS.values()]
    kinds = [*KINDS, *rng.choices([*KINDS], weights, k=count - len(KINDS))]
    rng.shuffle(kinds)
    return [(kind, random.Random(rng.random())) for kind in kinds]


def inflict(rig, kind, rng):
    """How many tries missed."""
    for tries in range(TRIES):
        hit = KINDS[kind][1](rig, rng)
        with (rig.folder / "faults.log").open("a") as log:
            print(time.strftime("%X"), kind, "" if hit else "(missed)", file=log)
        if hit:
            return tries
    raise checks.BrokenError(f"the fleet never came to the moment for: {kind}")


def await_calm(rig, clinics):
    end = time.monotonic() + CALM_SECONDS
    while True:
        try:
            return checks.fleet_has_converged(rig, clinics)
        except (checks.BrokenError, DaemonError):
            if time.monotonic() > end:
                raise
            time.sleep(0.5)


def open_clinics(rig, seed):
    """With a sealed group of a class that the base lacks, which must then survive each change of trunks."""
    clinics = [Clinic(device, seed) for device in rig.devices]
    for clinic in clinics:
        device = clinic.device
        checks.require(within(60, lambda own=device: clock_of(own) and own.client.status()["ready"]), "no release")
        for _ in range(0 if device.name == WITNESS else 6):
            clinic.see(toy.NEW_CLASS)
        device.client.learn()
        clinic.start()
    checks.require(within(60, lambda: not rig.operator("approve", toy.NEW_CLASS).returncode), "no update came")
    return clinics


def storm(rig, clinics, faults):
    for clinic in clinics:
        clinic.open.set()
    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        return sum(pool.map(lambda fault: inflict(rig, *fault), faults))
    finally:
        pool.shutdown(cancel_futures=True)
        for clinic in clinics:
            clinic.open.clear()
            with clinic.working:
                pass


def check_history(rig, clinics):
    traffic = checks.Traffic(rig.wire)
    checks.nothing_crashed(rig)
    for clinic in clinics:
        checks.no_label_is_lost(clinic)
        checks.only_whole_releases_served(clinic, traffic)
    return checks.no_update_counted_twice(rig, traffic)


def run(folder, seed, count):
    faults, missed, calms = schedule(random.Random(seed), count), 0, []
    with Rig(folder) as rig:
        rig.start()
        clinics = open_clinics(rig, seed)
        for start in range(0, count, STORM):
            missed += storm(rig, clinics, faults[start : start + STORM])
            ended = time.monotonic()
            check_history(rig, clinics)
            sealed = await_calm(rig, clinics)
            calms.append(time.monotonic() - ended)
            print(f"{min(count, start + STORM)} faults: converged in {calms[-1]:.0f} s", file=sys.stderr)
        for clinic in clinics:
            clinic.see(toy.NEW_CLASS)  # so that the last release, too, gives a verdict
        releases = check_history(rig, clinics)
    confirmed = sum((clinic.confirmed for clinic in clinics), Counter())
    made = Counter(kind for kind, _ in faults)
    rows = [
        *((kind, made[kind]) for kind in KINDS),
        ("faults", count),
        ("tries that missed their moment", missed),
        ("overflows of the broker's queue", rig.broker.log.read_text().count("are being dropped")),
        *((f"confirmed {what}", number) for what, number in confirmed.items()),
        ("releases checked", releases),
        ("sealed cases in the last", sealed),
        ("longest wait to converge, s", round(max(calms))),
    ]
    print(table(rows), "every invariant held", sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=500, help=f"at least {len(KINDS)}, which is each kind once")
    args = parser.parse_args()
    if os.getpid() != 1 or INSIDE not in os.environ:  # its disks, its loopback and every child end with the namespaces
        namespaces = ["unshare", "--map-root-user", "--mount-proc", "--net", "--pid", "--kill-child"]
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        os.execvpe("unshare", [*namespaces, sys.executable, *sys.argv], os.environ | threads | {INSIDE: "1"})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the first process of a namespace ignores it otherwise
    folder = Path(tempfile.mkdtemp(prefix="dermedge-faults-"))
    try:
        run(folder, args.seed, max(args.faults, len(KINDS)))
    except (checks.BrokenError, DaemonError) as error:
        for disk in folder.glob("*/disk"):
            shutil.copytree(disk / "state", disk.with_name("state"))
        sys.exit(f"BROKEN: {error}\nlogs and databases are in {folder}")
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
