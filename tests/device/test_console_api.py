"""The HTTP API behind the console, on a daemon in this process."""

import io
import json
import threading

import pytest
from PIL import Image

from dermedge.config import StudyConfig
from dermedge.console.api import create_app
from dermedge.device import Who
from dermedge.fleet.config import FleetConfig, PrivacyConfig
from dermedge.learning.groups import waiting
from dermedge.vocabulary import full_names
from support import CLASSES, jpeg, teach


@pytest.fixture
def serve(make_daemon):
    def make(**settings):
        daemon = make_daemon(**settings)
        return daemon, create_app(daemon).test_client()

    return make


def add(http, pattern="ringed", seed=700, **query):
    return http.post("/v1/cases", data=jpeg(pattern, seed), query_string=query).json


def label(http, number, name, **more):
    return http.put(f"/v1/cases/{number}/label", json={"label": name, **more})


def numbers(http, path="/v1/cases", **query):
    return [case["number"] for case in http.get(path, query_string=query).json]


def test_histopathology_outranks_opinion_and_undo_goes_back_step_by_step(serve):
    _, http = serve()
    captured = add(http)
    http.put("/v1/labeller", json={"labeller": "first"})
    opinion = label(http, 1, "even").json
    proven = label(http, 1, "dotted", basis="histopathology", labeller="second").json
    assert [(own["basis"], own["labeller"]) for own in (opinion, proven)] == [
        ("opinion", "first"),
        ("histopathology", "second"),
    ]
    for name in ("even", None):
        assert "by histopathology" in label(http, 1, name).json["error"]
    assert label(http, 1, "dotted").json == proven
    assert [own["label"] for own in http.get("/v1/cases/1/history").json] == [None, "even"]
    assert [http.post("/v1/cases/1/undo").json for _ in range(2)] == [opinion, captured]
    assert http.post("/v1/cases/1/undo").status_code == 400


def test_a_case_keeps_the_head_that_gave_its_verdict(serve):
    daemon, http = serve()
    first = add(http)
    teach(daemon.device, "veiled", 5)
    daemon.learner.learn()
    assert http.get("/v1/cases/1").json == first
    assert first["head"] != add(http)["head"] == daemon.status()["head"]


def test_only_what_bears_on_learning_withdraws_a_group(serve):
    daemon, http = serve(fleet=FleetConfig(host_key="ab" * 32))
    teach(daemon.device, "even", 5)
    daemon.learner.learn()
    label(http, 1, "even", basis="histopathology")
    assert http.patch("/v1/cases/1", json={"note": "excised"}).json["sealed_group"] == 1
    (outbox,) = http.get("/v1/outbox").json
    assert [(own["label"], own["patients"]) for own in outbox["sums"]] == [("even", 5)]
    assert len(http.get(f"/v1/outbox/{outbox['sequence']}").data) == outbox["bytes"]
    assert http.post("/v1/cases/2/undo").json["sealed_group"] is None
    assert http.get("/v1/outbox").json == []


def test_the_devices_own_guess_never_becomes_a_label(serve):
    daemon, http = serve()
    add(http)
    daemon.device.label(1, "even", provisional=True)
    assert http.patch("/v1/cases/1", json={"patient": "p"}).json["provisional"]
    label(http, 1, "dotted")
    assert http.post("/v1/cases/1/undo").json["label"] is None


def test_captures_belong_to_the_open_examination_until_the_next_patient(serve):
    daemon, http = serve(source="sim:")

    def subject(case):
        return case["examination"], case["patient"], case["lesion"]

    http.put("/v1/examination", json={"patient": "A", "lesion": "arm"})
    assert subject(http.post("/v1/cases").json) == (1, "A", "arm")
    assert subject(add(http, lesion="leg")) == (1, "A", "leg")
    assert len(http.get("/v1/examination").json["cases"]) == 2
    assert http.put("/v1/examination", json={"next_patient": True}).json["cases"] == []
    assert subject(add(http)) == (2, None, None)
    http.put("/v1/examination", json={"patient": "B", "lesion": "arm"})
    assert subject(add(http, patient="C")) == (3, "C", None)
    http.put("/v1/examination", json={"patient": "C"})
    daemon.device.db.set(captured_at=1)
    assert http.get("/v1/examination").json["patient"] is None
    assert subject(add(http)) == (4, None, None)


def test_a_waiting_page_hears_of_a_capture(serve):
    daemon, http = serve()
    revision = http.get("/v1/examination").json["revision"]
    (pedal := threading.Timer(0.1, daemon.device.capture, [jpeg(), Who()])).start()
    assert len(http.get(f"/v1/examination?after={revision}").json["cases"]) == 1
    pedal.join()


def test_blind_mode_gives_nothing_away_before_the_label(serve):
    daemon, http = serve(source="sim:", study=StudyConfig(blind=True))
    told = []
    daemon.device.on_verdict = told.append
    shown = [add(http), add(http, "even"), *(add(http, "tiles", seed) for seed in range(8))]
    assert all(case["verdict"] == shown[0]["verdict"] for case in shown)
    assert [value for value in shown[0]["verdict"].values() if value is not None] == ["hidden"]
    assert http.post("/v1/cases").json["hidden"]
    assert daemon.controls.show().endswith("STORED")
    for path in ("cases", "cases/1", "cases/1/lesion", "examination", "agreement"):
        assert not any(name in http.get(f"/v1/{path}").text for name in (*CLASSES, "unfamiliar"))
    assert [http.get(f"/v1/cases/1/{part}").status_code for part in ("heat-map", "similar")] == [409, 409]
    assert numbers(http, only="worth-labelling") == numbers(http)
    assert numbers(http, only="referred") == http.post("/v1/proposals").json == told == []

    labelled = label(http, 1, "even").json
    assert (labelled["verdict"]["label"], [case.number for case in told]) == ("ringed", [1])
    assert label(http, 1, "ringed").json["blind_label"] == "even"
    assert numbers(http, only="referred") == [1]


def test_a_label_is_blind_only_if_the_verdict_could_never_be_seen(serve):
    add(serve()[1])
    _, http = serve(study=StudyConfig(blind=True))
    assert http.get("/v1/cases/1").json["hidden"]
    add(http, seed=701)
    assert [label(http, number, "even").json["blind_label"] for number in (1, 2)] == [None, "even"]
    add(http, seed=702)
    assert serve()[1].get("/v1/cases/3").json["verdict"]["status"] == "ok"


def test_search_takes_text_as_text_in_any_letter_case(serve):
    _, http = serve()
    for patient, lesion in [("Ünal", "Arm"), ("ünal", "arm"), ("Anal", "arm"), ("100%_[a]*?", "x' OR 1 --")]:
        add(http, patient=patient, lesion=lesion)
    http.patch("/v1/cases/3", json={"note": "Ωmega\nsecond line"})
    label(http, 2, "even")
    wanted = {"ÜNAL": [2, 1], "%": [4], "_": [4], "[a]*?": [4], "' or 1": [4], "ωMEGA": [3], "3": [3], "^": []}
    assert {text: numbers(http, search=text) for text in wanted} == wanted
    assert numbers(http, search="arm", only="unlabelled", before=3) == [1]
    assert numbers(http, label="even") == numbers(http, only="corrected") == [2]
    assert numbers(http, "/v1/cases/2/lesion") == [1, 2]


def test_similar_cases_are_confirmed_ones_of_other_lesions(serve):
    daemon, http = serve()
    ringed = teach(daemon.device, "ringed", 3, clinic=0)
    teach(daemon.device, "veiled", 3, clinic=0)
    own, unlabelled = add(http, patient="p", lesion="arm"), add(http, seed=701, patient="q")
    label(http, add(http, patient="P", lesion="Arm")["number"], "ringed")
    similar = numbers(http, f"/v1/cases/{own['number']}/similar")
    assert similar[0] in ringed
    assert len(similar) == 4
    assert max(similar) < own["number"] < unlabelled["number"]


def test_pictures_show_any_format_and_go_with_an_erasure(serve):
    daemon, http = serve()
    Image.open(io.BytesIO(jpeg("ringed"))).save(tiff := io.BytesIO(), "TIFF")
    http.post("/v1/cases", data=tiff.getvalue())
    paths = [f"/v1/cases/1/{part}" for part in ("thumbnail", "picture", "heat-map")]
    pictures = [http.get(path).data for path in paths]
    assert {Image.open(io.BytesIO(data)).format for data in pictures} == {"JPEG"}
    http.put("/v1/examination", json={"patient": "Mustermann"})
    http.patch("/v1/cases/1", json={"note": "a private note"})
    label(http, 1, "rare disease", new_class=True)
    label(http, 1, "even")
    http.delete("/v1/cases/1")
    assert {http.get(path).status_code for path in paths} == {404}
    stored = daemon.device.db.path.read_bytes()
    assert not any(trace in stored for trace in (pictures[0][800:864], b"private note", b"rare disease", b"Mustermann"))


def test_the_status_counts_waiting_patients_as_sealing_does(serve):
    daemon, http = serve(fleet=FleetConfig(host_key="ab" * 32), privacy=PrivacyConfig(group_size=50))
    device = daemon.device
    for seed in range(8):  # pairs of cases, which only an unlabelled case of the same patient ties together
        label(http, add(http, seed=seed, next_patient=True)["number"], "even")
        add(http, seed=seed + 50, patient=f"p{seed // 2}")
    ((fresh, _),) = waiting(device.groups.kin(device.shareable(device.model))).values()
    assert len(fresh) <= 4
    assert daemon.status()["fleet"]["patients_needed"] == {"even": 50 - len(fresh)}


def test_classes_have_full_names_and_may_be_given_by_them(serve):
    assert full_names(["MEL", "nv", "other"], {"NV": "Mole"}) == {"MEL": "Melanoma", "nv": "Mole", "other": "other"}
    _, http = serve(full_names={"even": "Even pigment"})
    assert {"name": "even", "full_name": "Even pigment"} in http.get("/v1/classes").json
    assert label(http, add(http)["number"], "even PIGMENT", new_class=True).json["label"] == "even"


def test_metrics_hold_no_patient_data(serve):
    _, http = serve()
    label(http, add(http, patient="Mustermann", file="arm-0412.jpg")["number"], "dotted")
    text = http.get("/metrics").text
    assert {"dermedge_labelled_cases 1.0", "dermedge_capture_seconds_count 1.0"} <= set(text.splitlines())
    assert not any(word in text for word in ("Mustermann", "arm-0412", "dotted", "ringed"))


def test_the_commands_import_pathology_undo_and_export(start_daemon, bundle_file, tmp_path):
    daemon = start_daemon("--model", bundle_file)
    for seed in range(3):
        daemon.client.capture(jpeg(seed=seed), patient="Mustermann", lesion="arm" if seed else "leg")
    (results := tmp_path / "results.csv").write_text("patient,lesion,label\nMustermann,arm,ringed\nNobody,arm,even\n")
    assert daemon.cli("pathology", results).returncode == 1
    assert daemon.client.cases(only="labelled") == []
    results.write_text("patient,lesion,label\nMustermann,arm,ringed\n")
    assert daemon.cli("pathology", results).stdout == "labelled 2 cases\n"
    assert daemon.cli("label", 3, "--undo").stdout == "case 3  no label\n"
    assert [case["number"] for case in daemon.client.cases(only="histopathology")] == [2]
    assert json.loads(daemon.cli("export", tmp_path / "out", "--json").stdout) == {"images": 1}
    (sheet,) = (tmp_path / "out").glob("*.csv")
    assert "ringed" in sheet.read_text()
    assert "Mustermann" not in sheet.read_text()


def test_a_reference_typed_letter_by_letter_stays_in_its_examination_until_a_capture_takes_it(serve):
    _, http = serve()

    def typed(*texts):
        return [http.put("/v1/examination", json={"patient": text}).json["number"] for text in texts]

    add(http)
    assert typed("P", "P1", "P12", "P1") == [1] * 4
    add(http)
    assert typed("P12", "P123", "Q") == [2, 2, 3]


def test_blind_mode_hides_a_verdict_again_when_its_label_is_undone(serve):
    daemon, http = serve(study=StudyConfig(blind=True))
    daemon.device.on_verdict = (told := []).append
    add(http)
    label(http, 1, "even")
    assert http.post("/v1/cases/1/undo").json["verdict"]["status"] == "hidden"
    again = label(http, 1, "dotted").json
    assert (again["verdict"]["label"], again["blind_label"], len(told)) == ("ringed", "even", 1)


def test_a_class_is_found_by_any_spelling_and_an_added_one_moves_no_button(serve):
    _, http = serve(full_names={"even": "Even pigment"})
    for name in ("even", "aardvark"):
        label(http, add(http)["number"], name, new_class=True)
    assert [numbers(http, label=name) for name in ("EVEN", "even pigment", "Aardvark", "ringed")] == [[1], [1], [2], []]
    assert "is not a class" in http.get("/v1/cases?label=evn").json["error"]
    assert [own["name"] for own in http.get("/v1/classes").json] == [*sorted(CLASSES), "aardvark"]
