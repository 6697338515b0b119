"""Telling a release that fails on this device's images from images on which any release would fail."""

from collections.abc import Iterable

from dermedge.device import Device
from dermedge.errors import BundleError, ImageError, InferenceError, UnknownCaseError
from dermedge.inference import images
from dermedge.serving import Model

FAILURES = 3  # captures in a row


def latest(device: Device, release: int) -> list[int]:
    """The last few cases, if this release gave an error on every one."""
    rows = device.db.query("SELECT number, release, status FROM cases ORDER BY number DESC LIMIT ?", FAILURES)
    failed = [number for number, own, status in rows if own == release and status.startswith("error")]
    return failed if len(failed) == FAILURES else []


def remember(device: Device, numbers: Iterable[int]) -> None:
    """Later releases are tried on these cases first."""
    device.db.set(failed_cases=" ".join(map(str, numbers)))


def remembered(device: Device) -> list[int]:
    return [int(number) for number in device.db.get("failed_cases", "").split()]


def error_on(device: Device, model: Model, numbers: Iterable[int]) -> BundleError | None:
    """With the last error, if every one of these cases that is still there gives one."""
    found = None
    for number in numbers:
        try:
            model.classifier.examine(images.decode(device.cases.image(number)))
            return None
        except InferenceError as error:
            found = BundleError(f"it fails on this device's images: {error}")
        except (UnknownCaseError, ImageError):
            pass
    return found
