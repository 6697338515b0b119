"""The console in Chromium, on a device with 50,000 drawn cases and a 1080p video for its camera.

python benchmarks/console.py BUNDLE [--cases N]
"""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from playwright.sync_api import Page, sync_playwright

from dermedge.capture.synthetic import PATTERNS, draw_lesion
from dermedge.config import Config
from dermedge.console.client import Client, DaemonError
from dermedge.daemon import Daemon
from dermedge.device import Who
from dermedge.fleet.config import FleetConfig
from dermedge.inference.images import encode
from dermedge.store.cases import open_database
from dermedge.tables import table

HOST_KEY = "ab" * 32
CAPTURES, VISITS = 60, 10
PAGES = ("label", "cases", "case/25", "proposals", "studies", "device", "examine")

# Does something, and resolves to the milliseconds until the frame that shows a new `selector` has been drawn.
TIMER = """([act, selector]) => new Promise((resolve, reject) => {
  setTimeout(() => reject(new Error(`no new ${selector} in: ${document.body.innerText}`)), 20000);
  const [old, start] = [document.querySelector(selector), performance.now()];
  const observer = new MutationObserver(() => {
    if ([null, old].includes(document.querySelector(selector))) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - start)));
  });
  observer.observe(document.body, { childList: true, subtree: true });
  new Function(act)();
})"""
SPACE = "document.body.dispatchEvent(new KeyboardEvent('keydown', { key: ' ', bubbles: true }))"
SEARCH = """const box = document.querySelector('[type=search]');
box.value = box.value ? '' : 'nobody'; box.dispatchEvent(new Event('input'))"""
FRAMES = """async (seconds) => {
  const context = document.querySelector("canvas").getContext("2d");
  let frames = 0;
  context.drawImage = (...all) => { frames++; CanvasRenderingContext2D.prototype.drawImage.apply(context, all); };
  await new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
  return frames / seconds;
}"""


def film(path: Path) -> None:
    """Motion JPEG at 30 frames a second, as a USB dermoscope sends it."""
    lesion = cv2.resize(draw_lesion("dotted", np.random.default_rng(0), 1080)[..., ::-1], (1920, 1080))
    video = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 30, (1920, 1080))
    for step in range(90):
        video.write(np.roll(lesion, step, axis=1))
    video.release()


def stock(config: Config, count: int) -> None:
    """Fifty real captures, four in five labelled, are copied over five years; a patient has two cases."""
    with closing(open_database(config.state)) as db:
        db.query("PRAGMA synchronous = OFF")
        daemon = Daemon(config, db)
        device, rng = daemon.device, np.random.default_rng(0)
        classes = device.class_names()
        for at in range(50):
            case = device.capture(encode(draw_lesion(PATTERNS[at % 4], rng, 224)), Who(f"first-{at // 2}", "back"))
            if at % 5:
                device.label(case.number, classes[at % len(classes)])
        own = {
            "number": "n",
            "examination": "n / 2",
            "patient": "'patient-' || (n / 2)",
            "fingerprint": "hex(randomblob(8))",
            "label_order": "n",
            "captured_at": f"strftime('%Y-%m-%dT%H:%M:%S+00:00', 'now', (1825.0 * n / {count} - 1825) || ' days')",
        }
        copies = f"WITH RECURSIVE copies(n) AS (SELECT 51 UNION ALL SELECT n + 1 FROM copies WHERE n < {count})"
        with db.transaction():
            for name in ("cases", "images", "thumbnails", "features"):
                columns = ", ".join(own.get(row[1], row[1]) for row in db.query(f"PRAGMA table_info({name})"))
                db.query(f"{copies} INSERT INTO {name} SELECT {columns} FROM copies JOIN {name} ON number = n % 50 + 1")
            db.set(labels=count, examination=count)
        daemon.learner.learn()
    os.sync()


@contextmanager
def running(folder: Path, bundle: Path) -> Iterator[Client]:
    """In a fleet whose broker is away, so that groups are sealed and an update waits."""
    with socket.socket() as web, socket.socket() as broker:
        for probe in (web, broker):
            probe.bind(("127.0.0.1", 0))
        client = Client(web.getsockname()[1])
        fleet = f'[fleet]\nbroker = "mqtt://127.0.0.1:{broker.getsockname()[1]}"\nhost_key = "{HOST_KEY}"'
    (folder / "device.toml").write_text(f'port = {client.port}\nstate = "state"\nsource = "film.avi"\n{fleet}')
    command = [sys.executable, "-m", "dermedge", "run", "--config", folder / "device.toml", "--model", bundle]
    with subprocess.Popen(command) as daemon:
        try:
            while daemon.poll() is None:
                time.sleep(1)
                with suppress(DaemonError):
                    if not client.status()["learning"]["busy"]:
                        break
            yield client
        finally:
            daemon.terminate()


def times(page: Page, act: str, selector: str, count: int) -> list[float]:
    taken = []
    for _ in range(count):
        taken.append(page.evaluate(TIMER, [act, selector]))
        page.wait_for_timeout(400)
    return taken


@contextmanager
def learning(client: Client) -> Iterator[None]:
    """One pass after another, each with a new label."""
    stop = threading.Event()

    def learn() -> None:
        while not stop.is_set():
            (case,) = client.cases(only="unlabelled", limit=1, before=10_000)
            client.label(case["number"], client.status()["classes"][0])
            client.learn()

    (thread := threading.Thread(target=learn)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def measure(page: Page, client: Client) -> tuple[dict[str, list[float]], dict[str, list[float]], float]:
    page.goto(f"http://127.0.0.1:{client.port}/")
    page.locator(".live[data-state=good]").wait_for()
    rate, pages = page.evaluate(FRAMES, 8), {name: [] for name in (*PAGES, "search")}
    for _ in range(VISITS):
        for name in PAGES:
            pages[name] += times(page, f"location.hash = '{name}'", "h1", 1)
            if name == "cases":
                pages["search"] += times(page, SEARCH, "footer > *", 2)[:1]
    captures = {"trigger to verdict": times(page, SPACE, ".leading", CAPTURES)}
    with learning(client):
        captures["the same while learning"] = times(page, SPACE, ".leading", CAPTURES)
    return captures, pages, rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="one that gives a verdict on drawn lesions")
    parser.add_argument("--cases", type=int, default=50_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        film((folder := Path(name)) / "film.avi")
        stock(Config(model=args.bundle, state=folder / "state", fleet=FleetConfig(host_key=HOST_KEY)), args.cases)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 800, "height": 480}, bypass_csp=True)
        with running(folder, args.bundle) as client:
            captures, pages, rate = measure(page, client)
    rows = [(what, *(round(np.percentile(ms, at)) for at in (50, 95, 100))) for what, ms in (captures | pages).items()]
    print(table([("ms", "median", "p95", "worst"), *rows]), end="\n\n")

    from common import conclude  # it loads torch, which has no place in memory while times are taken

    conclude(
        *((f"{what}, p95", float(np.percentile(ms, 95)), "<=", 150) for what, ms in captures.items()),
        ("preview, frames a second", float(rate), ">=", 25),
        ("slowest page, p95", max(float(np.percentile(ms, 95)) for ms in pages.values()), "<=", 100),
    )


if __name__ == "__main__":
    main()
