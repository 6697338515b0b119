"""What is let go to save memory must change no result."""

import io
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from PIL import Image

from dermedge import pictures
from dermedge.capture import stream
from dermedge.inference import embedder, images, onnx_engine
from support import frame


def test_a_watched_stream_gives_the_sharpest_of_the_last_frames_and_keeps_no_loser(monkeypatch):
    monkeypatch.setattr(stream, "RECENT_SECONDS", np.inf)
    contrasts, made = [9, 3, 7, 5, 1, 2, 8, 4], []

    def frames():
        for contrast in contrasts:
            own = np.random.default_rng(0).integers(0, 2, (32, 32, 3), np.uint8) * np.uint8(contrast)
            made.append(weakref.ref(own))
            yield own

    watched = stream.Stream(SimpleNamespace(period=0, frames=frames), burst=3)
    for count in range(1, len(contrasts) + 1):
        watched.read()
        assert watched.sharpest().max() == max(contrasts[:count][-3:])
    assert [own().max() for own in made if own() is not None] == [8, 4]


def test_fp32_is_unloaded_while_int8_serves_and_returns_when_that_fails(bundle, monkeypatch):
    monkeypatch.setattr(embedder, "WORTH_INT8", np.inf)
    sessions, load = weakref.WeakSet(), onnx_engine._load
    monkeypatch.setattr(onnx_engine, "_load", lambda *args: sessions.add(own := load(*args)) or own)
    member = bundle.members[0]
    serving = embedder.Embedder.load([replace(member, int8=member.graph)], int8=True)
    expected = serving.features(inputs := serving.prepare(frame()))
    assert (serving.engine.name, len(sessions)) == ("onnxruntime int8", 1)
    monkeypatch.setattr(serving.engine, "run", lambda inputs: [expected * np.nan])
    assert np.array_equal(serving.features(inputs), expected)
    assert serving.engine.name == "onnxruntime"


def test_a_picture_is_upright_and_has_none_of_its_files_metadata():
    file, exif = io.BytesIO(), Image.Exif()
    exif.update({0x0112: 6, 0x013B: "Mustermann"})
    Image.fromarray(frame()[:100]).save(file, "JPEG", exif=exif, comment="Mustermann", xmp=b"Mustermann")
    shown = pictures.shrunk(images.picture(file.getvalue(), 640), 640)
    assert Image.open(io.BytesIO(shown)).size == (100, 224)
    assert b"Mustermann" not in shown
