"""Prometheus metrics. They hold counts and times alone: no class, verdict, reference or file name."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from flask import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from dermedge import thermal

if TYPE_CHECKING:
    from dermedge.daemon import Daemon


class _Device(Collector):
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon

    def collect(self) -> Iterator[Metric]:
        status, latency = self._daemon.status(), self._daemon.device.latency
        fleet = status["fleet"]
        for name, meaning, value in [
            ("ready", "1 if the device can classify", status["ready"]),
            ("release", "The release that serves", status["release"]),
            ("cases", "Cases stored", status["cases"]),
            ("labelled_cases", "Cases stored with a label", sum(status["labels"].values())),
            ("learning", "1 while learning runs or is due", status["learning"]["busy"]),
            ("proposals", "Open proposals", status["proposals"]),
            ("drift", "Kinds of drift that are present", len(status["drift"])),
            ("problems", "Problems that the status lists", len(status["problems"])),
            ("temperature_celsius", "The board's hottest sensor", thermal.celsius()),
            ("fleet_connected", "1 if the broker is reached", fleet and fleet["link"] == "connected"),
            ("sealed_groups", "Sealed groups", fleet and fleet["sealed_groups"]),
            ("outbox_bytes", "The size of the update that waits for the host", fleet and fleet["outbox_bytes"]),
        ]:
            if value is not None:
                yield GaugeMetricFamily(f"dermedge_{name}", meaning, float(value))
        meaning = "From an image to its stored verdict"
        yield SummaryMetricFamily("dermedge_capture_seconds", meaning, latency.count, latency.seconds)


def exposition(daemon: "Daemon") -> Response:
    registry = CollectorRegistry()
    registry.register(_Device(daemon))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), content_type=CONTENT_TYPE_LATEST)
