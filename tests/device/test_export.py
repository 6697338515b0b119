import io
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pydicom
import pytest
from msgspec.structs import replace
from PIL import Image

from dermedge import export, sheets
from dermedge.errors import DermedgeError
from dermedge.export.pictures import bare
from dermedge.inference.images import decode
from dermedge.store.cases import open_database
from pictures import CASE, FILES, PICTURE, saved

SECRET = b"k" * 32
JPEG = FILES["JPEG"]()


def exported(folder, cases, **options):
    pairs = (case if isinstance(case, tuple) else (case, JPEG) for case in cases)
    count = export.unpack(io.BytesIO(b"".join(export.archive(pairs, SECRET, **options))), folder)
    rows = [row.cells for row in sheets.read((folder / "cases.csv").read_bytes(), {"image"}.issubset, "", [])]
    assert count == len(rows) == len(list((folder / "images").iterdir()))
    return rows


def test_only_a_persons_label_is_exported(tmp_path):
    cases = [CASE, replace(CASE, number=2, provisional=True), replace(CASE, number=3, label=None)]
    assert [(row["case"], row["label"]) for row in exported(tmp_path / "a", cases)] == [("1", "MEL")]
    rows = exported(tmp_path / "b", cases, dicom=True)
    comments = [pydicom.dcmread(tmp_path / "b" / row["image"]).get("ImageComments") for row in rows]
    assert comments == ["MEL (opinion)", None, None]


@pytest.mark.parametrize("dicom", [False, True])
def test_nothing_names_a_patient_unless_asked(tmp_path, dicom):
    def everything(identified):
        exported(folder := tmp_path / str(identified), [CASE], dicom=dicom, identified=identified)
        return b"".join(path.read_bytes() for path in folder.rglob("*.*"))

    plain, identified = everything(False), everything(True)
    for text in (CASE.patient, CASE.lesion, CASE.labeller, CASE.note, "2026-03-04"):
        assert text.encode() in identified
        assert text.encode() not in plain
    assert b"20260304" not in plain
    assert b"guess" not in plain + identified and CASE.file.encode() not in plain + identified


def test_pseudonyms_keep_patients_together_and_apart(tmp_path):
    others = [
        {"patient": CASE.patient.upper(), "examination": 2},
        {"patient": "B", "examination": 3},
        {"patient": None},
    ]
    first, again, other, unnamed = exported(
        tmp_path, [CASE, *(replace(CASE, number=n, **change) for n, change in enumerate(others, 2))]
    )
    assert first["patient_id"] == again["patient_id"] != other["patient_id"]
    assert first["lesion_id"] == again["lesion_id"] != other["lesion_id"]
    assert first["group"] == unnamed["group"] != other["group"]


def test_a_device_keeps_its_own_secret(tmp_path):
    one, other = open_database(tmp_path / "a"), open_database(tmp_path / "b")
    assert export.secret(one) == export.secret(one) != export.secret(other)
    one.close(), other.close()


@pytest.mark.parametrize("kind", FILES)
def test_an_exported_image_is_the_same_frame(kind):
    assert np.array_equal(decode(bare(data := FILES[kind]())[0]), decode(data))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_what_a_camera_wrote_stays_behind(options):
    exif = Image.Exif()
    exif[0x0112], exif[0x013B] = 6, "PRIVATE"
    data = saved(PICTURE, "JPEG", exif=exif, comment=b"PRIVATE", xmp=b"PRIVATE", **options) + b"PRIVATE video"
    assert b"PRIVATE" not in bare(data)[0]
    assert np.array_equal(decode(bare(data)[0]), decode(data))


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="needs Debian's dicom3tools")
@pytest.mark.parametrize("identified", [False, True])
def test_dicom_passes_dciodvfy_and_holds_the_same_frame(tmp_path, identified):
    cases = [(replace(CASE, number=number), make()) for number, make in enumerate(FILES.values(), 1)]
    cases += [
        (replace(CASE, number=91, patient="名" * 100, lesion="a\\b", label="Névus \\ 痣"), JPEG),
        (replace(CASE, number=92, patient=None, lesion=None, label=None), saved(PICTURE.resize((201, 99)), "PNG")),
    ]
    for (_, image), row in zip(cases, exported(tmp_path, cases, dicom=True, identified=identified), strict=True):
        result = subprocess.run(["dciodvfy", tmp_path / row["image"]], capture_output=True, text=True)
        assert "DermoscopicPhotographyImage" in result.stderr
        assert result.returncode == 0 and "Error" not in result.stderr, result.stderr
        assert np.array_equal(decode((tmp_path / row["image"]).read_bytes()), decode(image))


def test_dicom_is_the_same_each_time_and_only_of_lesions(tmp_path):
    face = replace(CASE, number=3, verdict={"status": export.WRONG_MODALITY})
    for name in "ab":
        rows = exported(tmp_path / name, [CASE, replace(CASE, number=2, lesion="back"), face], dicom=True)
    one, two = (pydicom.dcmread(tmp_path / "a" / row["image"]) for row in rows)
    assert one == pydicom.dcmread(tmp_path / "b" / rows[0]["image"])
    assert one.StudyInstanceUID == two.StudyInstanceUID and one.SeriesInstanceUID != two.SeriesInstanceUID
    assert np.abs(one.pixel_array.astype(int) - PICTURE).mean() < 2


def test_dicom_names_its_extra_before_the_first_byte(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(DermedgeError, match=r"\[dicom\]"):
        export.archive([], SECRET, dicom=True)


def test_a_cut_export_has_no_list_and_an_old_one_is_not_mixed_in(tmp_path):
    whole = b"".join(export.archive([(CASE, JPEG)], SECRET))
    for length in (0, 700, whole.index(b"cases.csv"), whole.index(b"images/000001.jpg,")):
        with pytest.raises(DermedgeError, match="broke off"):
            export.unpack(io.BytesIO(whole[:length]), folder := tmp_path / str(length))
        assert not (folder / "cases.csv").exists()
    with pytest.raises(DermedgeError, match="not empty"):
        export.unpack(io.BytesIO(whole), folder)


def test_nothing_is_kept_of_the_cases_that_have_gone_out():
    tiny = saved(PICTURE.resize((8, 8)), "JPEG")
    held = []
    tracemalloc.start()
    for number, _ in enumerate(export.archive(((replace(CASE, number=n), tiny) for n in range(1000)), SECRET)):
        if number in (300, 999):
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 50_000
