"""Libraries that only some users need."""

from importlib.util import find_spec

from dermedge.errors import ImageError

MODULES = {"dicom": "pydicom", "heic": "pillow_heif"}


def require(extra: str) -> None:
    if not find_spec(MODULES[extra]):
        raise ImageError(
            f"""{extra.upper()} needs the `{extra}` extra: in dermedge's folder, pip install ".[{extra}]\""""
        )
