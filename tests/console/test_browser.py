"""The console in Chromium, against a real daemon."""

import os
import re
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from support import eventually, frame, jpeg

MARKUP = "<img src=x onerror=alert(1)>"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go(page, view):
    page.get_by_role("navigation").get_by_role("link", name=view).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(view)


def loaded(image):
    return eventually(lambda: image.evaluate("image => image.naturalWidth"))


def labels(daemon):
    return [case["label"] for case in reversed(daemon.client.cases())]


def test_capture_label_undo_and_a_new_class_by_touch_and_by_keyboard(console):
    daemon, page = console("--source", "sim:")
    expect(page.locator(".live")).to_have_attribute("data-state", re.compile("good|flawed"))
    page.get_by_label("Patient", exact=True).fill(MARKUP)
    button(page, "Next lesion").tap()
    button(page, "Capture").tap()
    expect(page.get_by_text("Your label")).to_be_visible()
    assert labels(daemon) == [None]
    button(page, "even").tap()
    expect(page.get_by_text("✓ even", exact=True)).to_be_visible()
    button(page, "Undo").tap()
    expect(page.get_by_text("Your label")).to_be_visible()
    button(page, "New class…").tap()
    page.keyboard.type(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_text(f"✓ {MARKUP}", exact=True)).to_be_visible()

    button(page, "Next patient").focus()
    page.keyboard.press("Space")
    expect(page.get_by_text("Case 2", exact=True)).to_be_visible()
    page.keyboard.press("h")
    page.keyboard.press("1")
    expect(page.get_by_text("✓ dotted", exact=True)).to_be_visible()
    page.keyboard.press("n")
    expect(page.get_by_role("heading", name="Ready")).to_be_visible()
    expect(page.get_by_label("Patient", exact=True)).to_have_value("")
    facts = [[case[key] for key in ("label", "basis", "patient", "lesion")] for case in daemon.client.cases()]
    assert facts == [["dotted", "histopathology", MARKUP, "E1-1"], [MARKUP, "opinion", MARKUP, "E1-1"]]

    daemon.client.capture(jpeg("ringed", 700))  # as a pedal or a watched folder would
    expect(page.locator(".leading li").first).to_contain_text("ringed")
    expect(page.get_by_text("⚑ Refer")).to_be_visible()
    assert loaded(page.get_by_alt_text("What counted most"))
    for view in ("Label", "Proposals", "Studies", "Device", "Cases"):
        go(page, view)
        expect(page.get_by_text("Nothing to show")).to_have_count(0)
        assert page.locator("main").evaluate("main => main.scrollWidth <= main.clientWidth")
    expect(page.get_by_role("link").filter(has_text=MARKUP)).to_have_count(2)


def test_upload_search_and_erasure_which_reaches_other_pages_and_the_cache(console):
    daemon, page = console()
    photos = {"ring.jpg": jpeg("ringed", 700), "notes.jpg": b"text", "flat.jpg": jpeg("even", 700)}
    files = [{"name": name, "mimeType": "image/jpeg", "buffer": data} for name, data in photos.items()]
    page.locator("[type=file]").set_input_files(files)
    expect(page.get_by_role("dialog", name="Added 2 photos of 3")).to_contain_text("notes.jpg: not a JPEG")
    page.keyboard.press("Escape")
    (other := page.context.new_page()).goto(f"{page.url}#cases")
    assert loaded(other.get_by_alt_text("Case 1"))
    go(page, "Cases")
    page.get_by_role("searchbox").fill("RING")
    expect(page.locator(".tile")).to_have_count(1)
    page.get_by_alt_text("Case 1").tap()
    assert loaded(page.get_by_alt_text("The captured image"))
    button(page, "Erase…").tap()
    button(page, "Erase for good").tap()
    expect(page.get_by_role("heading", name="No cases")).to_be_visible()
    expect(other.locator(".tile")).to_have_count(1)
    assert [case["file"] for case in daemon.client.cases()] == ["flat.jpg"]
    cached = "part => fetch(`/v1/cases/1/${part}`, {cache: 'force-cache'}).then(response => response.status)"
    assert [page.evaluate(cached, part) for part in ("thumbnail", "picture", "heat-map")] == [404] * 3


def test_a_lost_camera_and_a_lost_daemon_are_told_and_come_back(console, tmp_path):
    (node := tmp_path / "video0").touch()
    np.save(tmp_path / "scene.npy", frame("ringed", 700)[None] // 10)
    rig = {"CAMERA_RIG": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[1] / "fake_cameras")}
    daemon, page = console("--source", f"usb:{node}", env=os.environ | rig)
    live = page.locator(".live")
    expect(live).to_contain_text("Too dark")
    button(page, "Capture").tap()
    expect(page.locator(".verdict")).to_contain_text("No answer: too darkTurn the light on")
    node.unlink()
    expect(live).to_contain_text("No picture")
    button(page, "Capture").tap()
    expect(page.locator(".verdict")).to_contain_text("Nothing was capturedCamera")
    np.save(tmp_path / "scene.npy", frame("ringed", 700)[None])
    node.touch()
    expect(live).to_contain_text("✓ Focus and light")
    button(page, "Capture").tap()
    expect(page.locator(".leading")).to_contain_text("ringed")
    assert daemon.stop() == 0
    expect(page.get_by_role("alert")).to_be_visible()
    daemon.start()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(live).to_contain_text("✓ Focus and light")


def test_a_blind_study_from_the_queue_to_pathology_and_export(console):
    daemon, page = console(settings="[study]\nblind = true")
    daemon.client.capture(jpeg("ringed", 700))
    go(page, "Label")
    expect(page.get_by_text("Give your label first")).to_be_visible()
    expect(page.locator(".leading, .guess, .refer")).to_have_count(0)
    button(page, "even").tap()
    expect(page.locator(".leading li").first).to_contain_text("ringed")
    button(page, "Next").tap()
    expect(page.get_by_text("Nothing left to label")).to_be_visible()
    go(page, "Studies")
    page.locator("[type=file]").set_input_files({"name": "a.csv", "mimeType": "", "buffer": b"case,label\n1,ringed\n"})
    expect(page.get_by_text("Labelled 1 case by histopathology")).to_be_visible()
    assert [(case["blind_label"], case["label"]) for case in daemon.client.cases()] == [("even", "ringed")]
    with page.expect_download() as download:
        button(page, "Images and CSV").tap()
    assert b"ringed" in download.value.path().read_bytes()


def test_the_queue_moves_on_with_one_tap_and_proposals_are_merged_and_named(console):
    daemon, page = console()
    for seed in range(20):
        daemon.client.capture(jpeg("tiles" if seed < 10 else "report", seed + 300))
    go(page, "Label")
    button(page, "even").dblclick(delay=100)
    page.get_by_role("button", name="Undo #").tap()
    eventually(lambda: labels(daemon) == [None] * 20)
    go(page, "Proposals")
    button(page, "Group now").tap()
    expect(page.get_by_label("Merge")).to_have_count(2, timeout=90_000)
    for box in page.get_by_label("Merge").all():
        box.check()
    button(page, "Leave out case 1").tap()
    button(page, "Merge and name…").tap()
    page.get_by_label("New class").fill("not skin")
    button(page, "Add and label").tap()
    expect(page.get_by_text("No proposals")).to_be_visible()
    assert labels(daemon) == [None] + ["not skin"] * 19


def test_a_pedal_s_capture_takes_the_references_on_the_screen_though_no_field_was_left(console):
    daemon, page = console("--source", "sim:")
    patient, lesion = (page.get_by_label(name, exact=True) for name in ("Patient", "Lesion"))
    lesion.press_sequentially("left arm")
    for name in ("ALICE", "BOB"):
        patient.select_text()
        patient.press_sequentially(name)
        eventually(lambda own=name: page.request.get(f"{page.url}v1/examination").json()["patient"] == own)
        expect(page.get_by_text(f"Case {daemon.client.capture()['number']}", exact=True)).to_be_visible()
    facts = [[case[key] for key in ("examination", "patient", "lesion")] for case in daemon.client.cases()]
    assert facts == [[2, "BOB", None], [1, "ALICE", "left arm"]]
