import copy
import re

import numpy as np
import pytest
import torch

from dermedge import Classifier
from dermedge.bundle import Bundle
from dermedge.bundle.manifest import Manifest
from dermedge.inference.onnx_engine import OnnxEngine
from dermedge_host import data, trunks
from dermedge_host.errors import WeightsError
from dermedge_host.finetuning import teachers
from dermedge_host.finetuning.augmentation import augment
from dermedge_host.finetuning.checkpoints import Checkpoint
from dermedge_host.finetuning.network import Network
from dermedge_host.finetuning.run import Recipe, fine_tune
from dermedge_host.finetuning.team import Team
from support import CLASSES, frame, free_port, run, write_classes

ALONE, SHAPE = Team(torch.device("cpu")), ("early", 64)


@pytest.fixture(scope="module")
def model():
    return trunks.load_pretrained()


@pytest.fixture(scope="module")
def tune(model, tmp_path_factory):
    samples = data.load(write_classes(tmp_path_factory.mktemp("images"), each=8))
    labels = np.unique([sample.label for sample in samples], return_inverse=True)[1]

    def graph(folder, epochs=3, **options):
        (tuned,) = fine_tune(model, [SHAPE], samples, labels, True, Recipe(epochs, folder, ALONE, **options))
        return trunks.make_member(tuned, *SHAPE).graph

    return graph


def test_a_run_that_is_cut_short_resumes_and_ends_as_a_whole_one(tune, model, tmp_path, monkeypatch, caplog):
    whole, save = tune(tmp_path / "whole"), Checkpoint.save

    def save_and_stop(self, value):
        save(self, value)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", save_and_stop)
        tune(tmp_path / "cut")
    caplog.set_level("INFO")
    assert tune(tmp_path / "cut") == whole != trunks.make_member(model, *SHAPE).graph
    assert "resuming after epoch 1 of 3" in caplog.text
    assert tune(tmp_path / "cut", seed=1) != whole
    assert len(list((tmp_path / "cut").iterdir())) == 2


def test_a_damaged_checkpoint_is_named(tune, tmp_path):
    tune(tmp_path, epochs=1)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(WeightsError, match=path.name):
        tune(tmp_path, epochs=1)


def test_a_teacher_changes_the_trunk_and_is_asked_once(tune, tmp_path, monkeypatch):
    taught = tune(tmp_path, epochs=2, teachers=["dinov2"])
    assert taught != tune(tmp_path, epochs=2)
    monkeypatch.setattr(teachers, "features", None)
    assert tune(tmp_path, epochs=1, teachers=["dinov2"]) != taught


def test_the_network_that_is_trained_has_the_features_of_the_graph(model):
    taps, pixels = model.trunk.depths["middle"], frame("streaked", 3, 96)
    network = Network(copy.deepcopy(model), taps, 2, 0).eval()
    network.top = torch.nn.Identity()
    (expected,) = OnnxEngine([trunks.export(model, taps, 96)]).run([pixels])
    found = network(torch.tensor(pixels).permute(2, 0, 1)[None].float())[0].detach().numpy()
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)  # bfloat16 rounds


def test_views_keep_the_lesion_and_only_skin_is_turned():
    image = np.full((200, 80, 80, 3), 200, np.uint8)
    image[:, 15:40, 25:55] = 40
    torch.manual_seed(0)
    upright, turned = (augment(torch.from_numpy(image), 56, turn)[:, 0, 10:46, 10:46] < 100 for turn in (False, True))
    assert turned.flatten(1).any(1).all()
    on_top = [(own[:, :18].sum((1, 2)) > own[:, 18:].sum((1, 2))).float().mean() for own in (upright, turned)]
    assert on_top == [1, pytest.approx(0.5, abs=0.15)]


def test_two_processes_under_torchrun_write_one_bundle_that_classifies(tmp_path):
    images, out = write_classes(tmp_path / "images", each=10), tmp_path / "tuned.bundle"
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "-m", "dermedge_host"
    result = run("torch.distributed.run", *launch, "train", images, "--out", out, "--epochs", 2)
    assert result.returncode == 0, result.stderr
    assert sorted(re.findall(r"as process (\d) of 2", result.stderr)) == ["1", "2"]
    assert result.stderr.count("wrote ") == 1
    bundle = Bundle.read(out)
    assert Manifest.parse(bundle.pack()[0]).format == 2
    verdicts = [(name, Classifier.load(bundle).classify(frame(name, 700))) for name in CLASSES]
    assert sum(verdict.label == name for name, verdict in verdicts) >= 3
    assert all(verdict.refer and "too few lesions" in verdict.caution for _, verdict in verdicts)


@pytest.mark.parametrize(("options", "cause"), [("--epochs=-1", "from 0 on"), ("--teacher=dinov2", "give --epochs")])
def test_options_that_make_no_sense_are_refused(options, cause, tmp_path):
    images = write_classes(tmp_path / "images", each=2)
    assert cause in run("dermedge_host", "train", images, "--out", tmp_path / "b", options).stderr
