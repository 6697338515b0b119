"""The picture in a DICOM file."""

import io

import numpy as np
import pydicom
from PIL import Image
from pydicom.encaps import get_frame
from pydicom.pixels.processing import apply_color_lut
from pydicom.uid import DeflatedExplicitVRLittleEndian, JPEGBaseline8Bit

from dermedge.errors import ImageError


def open_dicom(data: bytes, max_pixels: int) -> Image.Image:
    if DeflatedExplicitVRLittleEndian.encode() in data[:1024]:  # pydicom would inflate it before its size is known
        raise ImageError("deflated DICOM is not read; save it uncompressed or as JPEG")
    dataset = pydicom.dcmread(io.BytesIO(data))
    if "PixelData" not in dataset:
        raise ImageError("the DICOM file holds no picture, or is cut short")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise ImageError(f"the DICOM file has {frames} frames; save the one to classify")
    if dataset.Rows * dataset.Columns > max_pixels:
        raise Image.DecompressionBombError
    syntax = dataset.file_meta.TransferSyntaxUID
    image: Image.Image
    if syntax == JPEGBaseline8Bit and dataset.PhotometricInterpretation.startswith("YBR"):
        # Opened as any other JPEG, so that the photo gives the same frame wrapped and unwrapped.
        image = Image.open(io.BytesIO(get_frame(dataset.PixelData, 0)), formats=["JPEG"])
    else:
        image = _from_pixels(dataset)
    if profile := dataset.get("ICCProfile"):
        image.info["icc_profile"] = profile
    return image


def _from_pixels(dataset: pydicom.Dataset) -> Image.Image:
    try:
        pixels, bits = dataset.pixel_array, dataset.BitsStored
    except RuntimeError as error:
        kind, reason = dataset.file_meta.TransferSyntaxUID.name, " ".join(str(error).split())
        raise ImageError(f"the DICOM file's {kind} pixels cannot be decoded ({reason})") from error
    if pixels.dtype.kind != "u":
        raise ImageError("the DICOM file has signed pixels, as no photograph does")
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)[..., :3]
        bits = 8 * pixels.itemsize
    pixels = (pixels >> (bits - 8) if bits >= 8 else pixels << (8 - bits)).astype(np.uint8, copy=False)
    return Image.fromarray(~pixels if dataset.PhotometricInterpretation == "MONOCHROME1" else pixels)
