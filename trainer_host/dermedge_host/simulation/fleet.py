"""A fleet on loopback. Devices are daemons, driven through their HTTP API; rounds close when all have reported."""

import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import zip_longest
from pathlib import Path

from dermedge.bundle import Bundle
from dermedge.console.client import Client, DaemonError
from dermedge.fleet.config import BrokerConfig
from dermedge.inference.images import read_file
from dermedge_host import data
from dermedge_host.config import HostConfig
from dermedge_host.errors import DataError, FleetError
from dermedge_host.fleet.decisions import approve
from dermedge_host.fleet.publishing import publish
from dermedge_host.fleet.rounds import close_round
from dermedge_host.fleet.server import Server
from dermedge_host.fleet.state import HostState
from dermedge_host.progress import progress
from dermedge_host.simulation.processes import Process, free_port, wait_until

log = logging.getLogger(__name__)

MAX_DEVICES = 32
NEVER = 86_400  # seconds; the driver says when to learn and when to close a round


class LocalFleet(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.devices: dict[str, Client] = {}
        self._processes: list[Process] = []
        self.state = self.enter_context(closing(HostState(folder / "host")))
        self.broker_port = free_port()
        self._broker = f"mqtt://127.0.0.1:{self.broker_port}"
        self.config = HostConfig(round_seconds=NEVER, fleet=BrokerConfig(broker=self._broker))

    def start(
        self, base: Bundle, validation: Sequence[data.Sample], devices: Sequence[str], driven: bool = True
    ) -> None:
        """Devices start with no model, and get the base over MQTT. If `driven`, they learn only when told."""
        self._spawn("broker", "dermedge_host.simulation.broker", str(self.broker_port)).await_port(self.broker_port)
        publish(self.state, base, validation, self.config)
        server = Server(self.config, self.state)
        stop = threading.Event()
        thread = threading.Thread(target=server.run, args=[stop], daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(stop.set)
        for number, name in enumerate(devices, 1):
            self.devices[name] = Client(port := free_port())
            config = self.folder / f"device-{number}.toml"
            config.write_text(
                f'state = "device-{number}"\nport = {port}\nsource = "sim:"\nadmit_camera = true\n'
                f"[learning]\ndelay_seconds = {NEVER if driven else 5}\n[discovery]\npool_size = 1000\n"
                f'[fleet]\nbroker = "{self._broker}"\nhost_key = "{self.state.public_key}"\n'
                f'device = "device-{number}"\n'
            )
            self._spawn(f"device-{number}", "dermedge", "run", "--config", str(config)).await_port(port)
        self.settle()

    def teach(self, samples: Mapping[str, Sequence[data.Sample]]) -> None:
        """Capture and label each device's images, a patient or lesion an examination; then have all learn."""
        queues = [
            [(self.devices[name], sample, family) for sample, family in zip(own, data.kin(own), strict=True)]
            for name, own in samples.items()
        ]

        def give(client: Client, sample: data.Sample, family: str) -> None:
            try:
                kind, _, reference = family.partition("=")
                who = {"lesion" if kind == "lesion_id" else "patient": reference[:100]} if reference else {}
                case = client.capture(read_file(sample.image), file=sample.image.name, next_patient=True, **who)
                client.label(case["number"], sample.label, new_class=True)
            except DaemonError as error:
                raise DataError(f"{sample.image}: {error}") from error

        turns = [[job for job in turn if job] for turn in zip_longest(*queues)]
        with ThreadPoolExecutor(len(queues)) as pool:
            done = (result for turn in turns for result in pool.map(lambda job: give(*job), turn))
            for _ in progress(done, "Capturing and labelling", sum(map(len, queues))):
                pass
            list(pool.map(Client.learn, self.devices.values()))
        self.settle()

    def round(self) -> bool:
        """Approve new classes and close a round. Whether it gave a release; if so, all devices now serve it."""
        for name in self.state.proposed():
            log.info("approved the new class %s", name)
            approve(self.state, name)
        before = self.state.release
        close_round(self.state, self.config)
        wait_until(lambda: not self.state.on_trial, "the canaries", 600)
        self.settle()
        return self.state.release != before

    def settle(self) -> None:
        """Wait until every device serves the latest release, and the host has confirmed its update."""

        def settled(name: str, client: Client) -> bool:
            status, release = client.status(), self.state.release
            if problem := status["problems"] or status["fleet"]["refusal"]:
                raise FleetError(f"{name}: {problem}")
            known = {own["device"]: own["release"] for own in self.state.devices()}.get(status["fleet"]["device"])
            idle = known == status["release"] and not status["learning"]["busy"] and not status["fleet"]["outbox_bytes"]
            return idle and release is not None and status["release"] == release.number

        for process in self._processes:
            process.check()
        wait_until(lambda: all(settled(*device) for device in self.devices.items()), "the devices to catch up", 600)

    @property
    def bundle(self) -> Bundle:
        assert self.state.release
        return self.state.db.bundle(self.state.release.manifest)

    def _spawn(self, name: str, module: str, *args: str) -> Process:
        self._processes.append(self.enter_context(Process.python(self.folder / f"{name}.log", module, *args)))
        return self._processes[-1]
