import io

import pytest
from msgspec.structs import replace

from dermedge import export
from dermedge_host import data, leaks
from dermedge_host.errors import DataError
from pictures import CASE
from support import jpeg

CLEAN = "image,label,lesion_id\nx/a.jpg,MEL,L1\nx/b.jpg,NV,L2\nx/c.jpg,MEL,L1\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "x").mkdir()
    for name in "abcd":
        (tmp_path / "x" / f"{name}.jpg").write_text(name)

    def load(text, encoding="utf-8"):
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        return data.load(tmp_path / "data.csv")

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "Study 4, spring\n,,\n" + CLEAN + ",,\n\n",
        CLEAN.replace("image,label,lesion_id", '"Image", "LABEL", Lesion ID'),
        CLEAN.replace("x/", "x\\").replace("c.jpg,MEL", "c.jpg, mel "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN + CLEAN,
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("x/", "").replace(".jpg", ""),
    ],
)
def test_a_csv_as_people_save_it_reads_like_the_clean_one(load, text):
    assert [(s.image, s.label, s.columns) for s in load(text)] == [(s.image, s.label, s.columns) for s in load(CLEAN)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,dx\nx/a.jpg,MEL", "no header"),
        ("image,label\n", "no labelled images"),
        ("image,label,Label\nx/a.jpg,a,b", "two columns"),
        (CLEAN + "x/d.jpg,,L4", "line 5: no label"),
        (CLEAN + "x/d.jpg,MEL,in situ,L4", "line 5: more cells"),
        (CLEAN + "x/a.jpg,NV,L1", "labelled both"),
        (CLEAN + "x/a.jpg,MEL,L9", "listed twice"),
        (CLEAN + "gone,NV,L1", "gone: no image of this name"),
        ("image,MEL,NV\na,1.0,1.0", "line 2: one class must be 1"),
        ("image,MEL,NV\na,0.0,0.0", "all are 0"),
        ("image,MEL,NV\na,0.7,0", "MEL = 0.7"),
        (CLEAN + "x/gone.jpg,NV,L1", "gone.jpg: no such file"),
        (CLEAN + 'x/d.jpg,"NV,L1\n', "line"),
    ],
)
def test_a_wrong_csv_names_the_cause(load, text, cause):
    with pytest.raises(DataError, match=cause):
        load(text)


def test_unicode_text_is_read_and_a_code_page_is_not_guessed(load):
    text = CLEAN.replace("NV", "Névus")
    assert load(text.replace(",", "\t"), "utf-16") == load(text)
    with pytest.raises(DataError, match=r"line 3: .*'CSV UTF-8'"):
        load(text, "cp1252")


def test_kin_follows_chains_of_identifiers_and_ignores_missing_ones(load):
    rows = ["x/a.jpg,A,L1,P1", "x/b.jpg,A,L2,p1", "x/c.jpg,B,L2,NA", "x/d.jpg,B,,NA"]
    for order in (rows, rows[::-1]):
        samples = load("\n".join(["image,label,lesion_id,patient_id", *order]))
        keys = {sample.image.stem: key for sample, key in zip(samples, data.kin(samples), strict=True)}
        assert keys == {"a": "lesion_id=l2", "b": "lesion_id=l2", "c": "lesion_id=l2", "d": "x/d.jpg"}


def test_a_saved_list_reads_back_and_holds_no_formula(load, tmp_path):
    samples = load('image,label\nx/a.jpg,"=1+1, b"\n')
    data.save(samples, path := tmp_path / "elsewhere" / "list.csv")
    assert '"\'=1+1, b"' in path.read_text()
    assert [(s.image.resolve(), s.label) for s in data.load(path)] == [(samples[0].image, "=1+1, b")]


def put(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name.rpartition("/")[2])


def test_isic_2019_loads_as_downloaded(tmp_path, caplog):
    ids = ["ISIC_1", "ISIC_2_downsampled", "ISIC_3"]
    put(tmp_path, *(f"ISIC_2019_Training_Input/{name}.jpg" for name in ids), "ISIC_2019_Training_Input/LICENSE.txt")
    (tmp_path / "resized").mkdir()
    (tmp_path / "resized" / "ISIC_1.jpg").write_text("another")
    (truth := tmp_path / "ISIC_2019_Training_GroundTruth.csv").write_text(
        "image,MEL,NV,UNK\r\nISIC_1,0.0,1.0,0.0\r\nISIC_2_downsampled,1.0,0.0,0.0\r\nISIC_3,1.0,0.0,0.0\r\n"
    )
    assert len(set(data.kin(data.load(truth)))) == 3
    assert "ISIC_2019_Training_Metadata.csv is not beside" in caplog.text
    (tmp_path / "ISIC_2019_Training_Metadata.csv").write_text(
        "image,age_approx,lesion_id,sex\nISIC_3,30,BCN_7,male\nISIC_1,55,,female\nISIC_2_downsampled,30,BCN_7,male\n"
    )
    samples = data.load(truth)
    assert [(s.image.stem, s.label) for s in samples] == list(zip(ids, ["NV", "MEL", "MEL"], strict=True))
    assert data.kin(samples) == ["ISIC_2019_Training_Input/ISIC_1.jpg", "lesion_id=bcn_7", "lesion_id=bcn_7"]
    assert data.load(tmp_path) == samples


def test_ham10000_loads_as_downloaded(tmp_path):
    put(tmp_path, "HAM10000_images_part_1/ISIC_1.jpg", "HAM10000_images_part_2/ISIC_2.jpg")
    with pytest.raises(DataError, match="not classes"):
        data.load(tmp_path)
    put(tmp_path, "ham10000_images_part_1/ISIC_1.jpg")  # as Kaggle's archive repeats them
    (tmp_path / "HAM10000_metadata").write_text(
        "lesion_id,image_id,dx,dx_type,dataset\nHAM_1,ISIC_1,nv,histo,vidir\nHAM_2,ISIC_2,akiec,histo,rosendahl\n"
    )
    samples = data.load(tmp_path)
    assert [(s.label, s.columns["site"]) for s in samples] == [("NV", "vidir"), ("AKIEC", "rosendahl")]
    assert data.kin(samples) == ["lesion_id=ham_1", "lesion_id=ham_2"]
    (tmp_path / "ham10000_images_part_1/ISIC_1.jpg").write_text("another")
    with pytest.raises(DataError, match="ISIC_1 could be"):
        data.load(tmp_path)


def test_duplicates_stay_together_and_those_with_two_labels_are_left_out(tmp_path, caplog):
    put(tmp_path, "A/1.jpg", "A/old/1.jpg", "A/2.jpg", "B/2.jpg", "B/3.jpg", "A/Thumbs.db", "@eaDir/4.jpg")
    samples = data.load(tmp_path)
    assert [str(s.image.relative_to(tmp_path)) for s in samples] == ["A/1.jpg", "A/old/1.jpg", "B/3.jpg"]
    first, copy, other = data.kin(samples)
    assert first == copy != other
    assert f"A/1.jpg (A) = {tmp_path}/A/old/1.jpg (A)" in caplog.text
    assert f"A/2.jpg (A) = {tmp_path}/B/2.jpg (B)" in caplog.text


def test_a_duplicate_ties_two_lesions(load, tmp_path):
    (tmp_path / "x" / "d.jpg").write_text("a")
    assert data.kin(load(CLEAN + "x/d.jpg,MEL,L3")) == ["lesion_id=l1", "lesion_id=l2", "lesion_id=l1", "lesion_id=l1"]


def test_every_unreadable_image_is_named(load):
    with pytest.raises(DataError, match=r"(?s)3 of the images.*a\.jpg: not a JPEG.*c\.jpg"):
        list(data.each_frame(load(CLEAN), lambda *_: None, "Reading"))


def test_leaks_are_named_even_once_the_training_images_are_gone(load, tmp_path, caplog):
    put(tmp_path, "x/e.jpg")
    (tmp_path / "x" / "copy.jpg").write_text("a")
    base, bundle = load(CLEAN), tmp_path / "out" / "skin.bundle"
    test = load("image,label,lesion_id\nx/copy.jpg,NV,\nx/d.jpg,NV,l1\nx/e.jpg,NV,L2\n")
    assert leaks.from_training(bundle, test) is None
    assert leaks.between(base, test) == 3
    leaks.record(bundle, base, validation=[base[1]])
    base[0].image.unlink()
    caplog.clear()
    assert leaks.from_training(bundle, test) == 2
    assert "copy.jpg is the same image as ../x/a.jpg" in caplog.text
    assert "d.jpg shares lesion_id 'l1' with ../x/c.jpg" in caplog.text


@pytest.mark.parametrize("dicom", [False, True])
def test_a_devices_export_loads_with_its_patients_grouped(tmp_path, dicom):
    labels = ["=SUM(1)", "'-x", 'Névus; +, "b"', "MEL"]
    people = [("a", 1), ("a", 2), (None, 2), ("b", 3)]
    cases = [
        (replace(CASE, number=n, label=label, patient=patient, examination=examination), jpeg(seed=n))
        for n, (label, (patient, examination)) in enumerate(zip(labels, people, strict=True))
    ]
    export.unpack(io.BytesIO(b"".join(export.archive(cases, b"secret", dicom))), tmp_path)
    samples = data.load(tmp_path)
    assert [sample.label for sample in samples] == labels
    first, same_patient, same_examination, other = data.kin(samples)
    assert first == same_patient == same_examination != other
    assert set(data.each_frame(samples, lambda _, frame: frame.shape, "Reading")) == {(224, 224, 3)}


def test_a_class_takes_its_commonest_spelling(load):
    assert {s.label for s in load("image,label\nx/a.jpg,mel\nx/b.jpg,MEL\nx/c.jpg,MEL\n")} == {"MEL"}


@pytest.mark.parametrize(
    ("header", "cells", "families"),
    [
        ("Patient", "P1 P1 P2 P2", 2),
        ("lesion", "L1 L1 L2 L3", 3),
        ("lesion", "arm leg arm hip", 4),
        ("lesion", "a a b b", 4),
    ],
)
def test_short_headers_keep_images_together_if_they_can_be_identifiers(load, header, cells, families):
    rows = zip("abcd", ("MEL", "MEL", "NV", "NV"), cells.split(), strict=True)
    samples = load(f"image,label,{header}\n" + "".join(f"x/{name}.jpg,{label},{cell}\n" for name, label, cell in rows))
    assert len(set(data.kin(samples))) == families


def test_folders_of_splits_are_not_taken_for_classes(tmp_path):
    for name in ("Train/MEL", "test/MEL"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.jpg").write_text(name)
    with pytest.raises(DataError, match="splits, not classes"):
        data.load(tmp_path)
