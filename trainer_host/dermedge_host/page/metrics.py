"""The fleet in Prometheus's terms. No series is per device, so their number does not grow with the fleet."""

from collections.abc import Mapping
from datetime import datetime

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest

from dermedge_host.page.overview import Overview


def exposition(overview: Overview, expiries: Mapping[str, datetime]) -> bytes:
    registry, views = CollectorRegistry(), overview.views()
    ProcessCollector(registry=registry)
    gauges = {
        "broker_connected": ("Whether the host is connected to the broker", not overview.link),
        "problems": ("Problems of the host itself", len(overview.problems)),
        "release": ("The number of the release that is handed to all", overview.release),
        "balanced_accuracy": ("Of that release, on the validation data", overview.accuracy),
        "candidate_refused": ("Whether the last round's candidate was refused", bool(overview.objection)),
        "proposed_classes": ("New classes that wait for approval", len(overview.proposed)),
        "devices": ("Devices that the host knows of, and has not revoked", len(views["all"])),
        "devices_offline": ("Devices that are not connected", len(views["offline"])),
        "devices_behind": ("Devices on an earlier release, or none", len(views["behind"])),
        "devices_drifting": ("Devices with a drift alert", len(views["drifting"])),
        "devices_troubled": ("Devices with a problem, or whose update is set aside", len(views["troubled"])),
    }
    for name, (meaning, value) in gauges.items():
        if value is not None:
            Gauge(name, meaning, namespace="dermedge_host", registry=registry).set(value)
    name = "dermedge_host_certificate_expiry_timestamp_seconds"
    expiry = Gauge(name, "When a certificate expires", ["certificate"], registry=registry)
    for whose, end in expiries.items():
        expiry.labels(whose).set(end.timestamp())
    return generate_latest(registry)
