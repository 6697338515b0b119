"""`dermedge sort`: copy an archive's images into one folder for each modality. The archive is only read."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from dermedge.errors import ConfigError, ImageError, InferenceError
from dermedge.files import write_atomically
from dermedge.inference import images
from dermedge.inference.classifier import Classifier, in_parallel

UNSORTED = "unsorted"


def sort(classifier: Classifier, archive: Path, out: Path) -> Iterator[tuple[Path, Path | None, str | None]]:
    """Each image, its copy, and the error if there was one. An image with no modality is copied to `unsorted`."""
    if not classifier.screen.scope.modality:
        raise ConfigError("this bundle has no modality head; train one with `dermedge-host train --modality DATA`")
    if archive.resolve().is_relative_to(out.resolve()):
        raise ConfigError("--out must not be the archive, nor a folder above it")
    # By content too, since archives often hold images with no ending or a wrong one.
    found = (parent / name for parent, files in images.walk(archive, hidden=True) for name in files)
    outside = (path for path in found if not path.resolve().is_relative_to(out.resolve()))
    paths = [path for path in outside if images.is_image_name(path.name) or _looks_like_image(path)]

    def modality(path: Path) -> tuple[str | None, str | None]:
        try:
            return classifier.classify(images.decode(images.read_file(path))).modality, None
        except (ImageError, InferenceError) as error:
            return None, f"{path}: {error}"

    for path, (name, problem) in zip(paths, in_parallel(modality, paths), strict=True):
        folder = out / re.sub(r"^\.|[/\\]", "_", name or UNSORTED)  # a class name is text, not a path
        try:
            yield path, _copy(path, folder / path.relative_to(archive)), problem
        except (ImageError, OSError) as error:
            yield path, None, f"{path}: not copied: {error}"


def _looks_like_image(path: Path) -> bool:
    try:
        if path.is_file():
            Image.open(path).close()
        return path.is_file()
    except UnidentifiedImageError:
        return False
    except Exception:  # it may be one, so it is reported and not passed over
        return True


def _copy(source: Path, wanted: Path) -> Path:
    """Under the first name that is free or already holds these bytes, so that a second run adds nothing."""
    data = images.read_file(source)
    names = (wanted.with_stem(f"{wanted.stem}-{number}") if number > 1 else wanted for number in count(1))
    target = next(path for path in names if not os.path.lexists(path) or (path.is_file() and path.read_bytes() == data))
    if not target.exists():
        write_atomically(target, data, source.stat().st_mode & 0o666)
        with suppress(OSError):  # not every file system keeps times
            shutil.copystat(source, target)
    return target
