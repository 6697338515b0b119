"""Files as cameras, phones and editors write them."""

import io
import sys

import numpy as np
import pydicom
import pytest
from PIL import Image, ImageFile

import dermedge
from dermedge import Classifier
from dermedge.errors import ImageError
from dermedge.inference.field import crop_to_field
from dermedge.inference.images import decode, find_images, read_image
from pictures import FILES, PICTURE, dicom, saved

GREY = np.asarray(PICTURE)[..., 1]


@pytest.fixture(scope="module")
def classifier(bundle):
    return Classifier.load(bundle)


@pytest.mark.parametrize("kind", FILES)
def test_every_format_gives_the_same_picture_and_verdict(classifier, kind):
    frame = decode(FILES[kind]())
    assert np.abs(frame.astype(int) - PICTURE).mean() < 1.7
    verdict, original = classifier.classify(frame), classifier.classify(np.asarray(PICTURE))
    assert (verdict.status, verdict.label, verdict.refer) == ("ok", original.label, original.refer)


def test_the_p3_sample_would_be_wrong_without_its_profile():
    assert np.abs(np.asarray(Image.open(io.BytesIO(FILES["PNG P3"]()))).astype(int) - PICTURE).mean() > 2.5


@pytest.mark.parametrize(
    "data",
    [saved(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"), dicom(~GREY, "MONOCHROME1")],
    ids=["16-bit", "inverted DICOM"],
)
def test_grey_is_scaled_not_clipped(data):
    assert (decode(data) == GREY[..., None]).all()


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_half_written_file_is_refused(kind):
    data = FILES[kind]()
    for length in (0, 20, 140, len(data) // 3):
        with pytest.raises(ImageError):
            decode(data[:length])


@pytest.mark.parametrize("kind", ["JPEG", "JPEG progressive", "PNG alpha"])
def test_a_copy_that_was_given_its_full_size_first_is_refused(kind):
    data = FILES[kind]()
    with pytest.raises(ImageError, match="damaged"):
        decode(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"<html>", "not a JPEG"),
        (dicom(np.stack([GREY, GREY]), "MONOCHROME2"), "2 frames"),
        (dicom(GREY.astype(np.int16), "MONOCHROME2", 16), "signed"),
        (dicom(syntax=pydicom.uid.DeflatedExplicitVRLittleEndian), "deflated"),
        (dicom(jpeg=FILES["JPEG"](), syntax=pydicom.uid.JPEGLosslessSV1), "JPEG Lossless"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_name_the_cause(data, cause):
    with pytest.raises(ImageError, match=cause):
        decode(data)


def test_too_many_pixels_are_refused_before_any_is_decoded(monkeypatch):
    jpeg = FILES["JPEG"]()
    size = jpeg.index(b"\xff\xc0") + 5
    jpeg = jpeg[:size] + (9000).to_bytes(2, "big") * 2 + jpeg[size + 4 :]
    files = [jpeg, dicom(jpeg=jpeg), dicom(Rows=9000, Columns=9000), saved(Image.new("1", (9000, 9000)), "PNG")]
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")
    for data in files:
        with pytest.raises(ImageError, match="80 megapixels"):
            decode(data)


@pytest.mark.parametrize(
    ("kind", "module", "extra"), [("HEIC turned", "pillow_heif", "heic"), ("DICOM", "pydicom", "dicom")]
)
def test_a_missing_extra_is_named(monkeypatch, kind, module, extra):
    data = FILES[kind]()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImageError, match=rf"\[{extra}\]"):
        decode(data)


def test_a_large_jpeg_is_scaled_but_never_below_what_its_field_of_view_needs():
    large = PICTURE.resize((2000, 1500))
    assert decode(data := saved(large, "JPEG")).shape == (375, 500, 3)
    assert decode(data, None).shape == (1500, 2000, 3)
    surrounded = Image.new("RGB", large.size)
    surrounded.paste(large.resize((600, 600)), (700, 450))
    assert min(crop_to_field(decode(saved(surrounded, "JPEG"))).shape[:2]) >= 224


def test_stray_files_are_passed_over_and_any_name_is_read(tmp_path):
    wanted = ["A.JPG", "b.Dcm", "c.HEIC", "sub/родинка 痣.Jpeg"]
    strays = [".DS_Store", "._A.JPG", "Thumbs.db", "jpg", "d.jpg.part", "@eaDir/A.JPG/T.jpg", "$RECYCLE.BIN/e.jpg"]
    for name in wanted + strays:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(FILES["BMP"]())
    assert list(find_images(tmp_path)) == [tmp_path / name for name in wanted]
    assert all(np.array_equal(read_image(tmp_path / name), PICTURE) for name in wanted)


def test_dicom_files_with_no_ending_are_found_and_their_index_is_not(tmp_path):
    for name in ("IM000001", "1.2.840.7", "DICOMDIR", ".IM2"):
        (tmp_path / name).write_bytes(dicom())
    (tmp_path / "README").write_text("no image")
    assert [path.name for path in find_images(tmp_path)] == ["1.2.840.7", "IM000001"]
    assert np.array_equal(dermedge.read_image(str(tmp_path / "IM000001")), PICTURE)
