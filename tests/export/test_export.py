"""The parity gate, and writing a bundle safely."""

import errno
import json
import shutil

import numpy as np
import onnx
import pytest
import torch

from imlvit_deploy import BundleError, ParityError, Runtime
from imlvit_deploy.bundle.folder import Bundle, find_bundle
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.export import forms, writer
from imlvit_deploy.export.replacing import staged
from imlvit_deploy.export.writer import export
from imlvit_deploy.model.reference.checkpoint import load_checkpoint
from imlvit_deploy.system import files
from tests.support import ROOT, assert_close, micro_checkpoint, picture, python


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


@pytest.mark.parametrize(
    ("precision", "passing", "failing"),
    [
        ("fp32", (9e-5, 9e-5, 0.1), [(0, 1.1e-4, 0)]),
        ("fp16", (3e-3, 5e-2, 0.003), [(3.1e-3, 0, 0), (0, 0.051, 0), (0, 0, 0.0031)]),
        ("bf16", (1.5e-2, 0.25, 0.015), [(0.016, 0, 0), (0, 0.26, 0), (0, 0, 0.016)]),
    ],
)
def test_the_limits(precision, passing, failing):
    assert Parity(*passing).passes(precision)
    assert not any(Parity(*figures).passes(precision) for figures in failing)
    broken = Parity.between(np.array([0.1, np.nan]), np.array([0.1, 0.2]))
    assert not Parity.worst([Parity(0, 0, 0), broken, Parity(0, 0, 0)]).passes(precision)


def test_the_check_sees_each_precisions_rounding(tmp_path):
    errors = {}
    for precision in ("fp32", "fp16", "bf16"):
        errors[precision] = export(micro_checkpoint(), tmp_path / precision, precision).parity[f"128x128 {precision}"][
            "mean"
        ]
        graph = onnx.load(tmp_path / precision / "model.onnx").graph
        weight = next(tensor for tensor in graph.initializer if tensor.name.endswith("fc1.weight"))
        assert onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).name == precision.replace("fp", "float").replace(
            "bf", "bfloat"
        )
    assert 30 * errors["fp32"] < errors["fp16"] < errors["bf16"] / 3


def test_a_wrong_graph_fails_and_leaves_the_earlier_bundle(micro_copy, monkeypatch):
    before = contents(micro_copy)
    monkeypatch.setitem(forms.FORMS, "hybrid", lambda site, q, k, v, *_: site.mix(site.scores(site.scaled(q), k), v))
    with pytest.raises(ParityError, match="misses fp16 parity"):
        export(micro_checkpoint(), micro_copy)
    assert contents(micro_copy) == before
    assert visible(micro_copy.parent) == ["copy"]


def test_activations_in_the_thousands_export_correctly(tmp_path):
    checkpoint = micro_checkpoint()
    model = checkpoint.model
    model.featurePyramid_net.simfp_2[5].weight *= 2000
    model.featurePyramid_net.simfp_4[0].weight *= 10
    model.encoder_net.blocks[3].mlp.fc2.bias[5] = 2000
    export(checkpoint, tmp_path / "large")
    with Runtime(tmp_path / "large", device="cpu") as runtime:
        assert_close(runtime.predict(picture(90, 128)).probability, model.predict(picture(90, 128)))


@pytest.mark.parametrize("scale", [4e4, 1e7], ids=["activations", "weights"])
def test_overflow_is_refused_with_the_layers_name_and_bf16_takes_it(tmp_path, scale):
    checkpoint = micro_checkpoint()
    mlp = checkpoint.model.encoder_net.blocks[7].mlp
    mlp.fc1.weight *= scale
    mlp.fc2.weight /= scale
    with pytest.raises(ParityError, match=r"encoder_net\.blocks\.7\.mlp\.fc1 overflow fp16"):
        export(checkpoint, tmp_path / "bundle")
    assert visible(tmp_path) == []
    assert export(checkpoint, tmp_path / "bundle", "bf16").precision == "bf16"


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), BundleError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_full_disk_or_an_interrupt_leaves_the_earlier_bundle(micro_copy, monkeypatch, failure, raised):
    def fail(*_):
        raise failure

    before = contents(micro_copy)
    monkeypatch.setattr(writer.WeightStore, "_place", fail)
    with pytest.raises(raised):
        export(micro_checkpoint(seed=1), micro_copy)
    assert contents(micro_copy) == before
    assert visible(micro_copy.parent) == ["copy"]


@pytest.mark.parametrize("swap", [files.RENAME_EXCHANGE, -1], ids=["in one step", "by two renames"])
def test_a_killed_export_leaves_the_bundle_and_the_next_replaces_it(micro_copy, monkeypatch, swap):
    code = "import os, sys, pathlib\nfrom imlvit_deploy.export.replacing import staged\n"
    code += "with staged(pathlib.Path(sys.argv[1])) as folder: (folder / 'half').touch(); os._exit(9)"
    before = Bundle(micro_copy).identity
    assert python("-c", code, micro_copy).returncode == 9
    assert Bundle(micro_copy).identity == before
    monkeypatch.setattr(files, "RENAME_EXCHANGE", swap)
    export(micro_checkpoint(seed=1), micro_copy)
    assert Bundle(micro_copy).identity != before
    assert visible(micro_copy.parent) == ["copy"]


def test_only_a_bundle_is_overwritten(micro_copy, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/manifest.json").write_text('{"name": "a web app"}')
    (micro_copy / "notes.txt").write_text("mine")
    (tmp_path / "file").write_text("mine")
    for target, cause in [
        ("site", "something else"),
        ("copy", "notes.txt"),
        ("file", "not a bundle"),
        (".", "no manifest"),
    ]:
        with pytest.raises(BundleError, match=f"Not overwriting.*{cause}"):
            export(micro_checkpoint(), tmp_path / target)
    assert (micro_copy / "notes.txt").read_text() == (tmp_path / "file").read_text() == "mine"


def test_two_exports_do_not_share_a_folder(tmp_path):
    with staged(tmp_path / "bundle"), pytest.raises(BundleError, match="Another export"):
        export(micro_checkpoint(), tmp_path / "bundle")


def test_any_damaged_or_missing_file_is_named_at_load(micro_copy):
    for name, content in contents(micro_copy).items():
        middle = len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 0xFF]) + content[middle + 1 :]
        for damage in (flipped, content[:middle], None):
            (micro_copy / name).unlink() if damage is None else (micro_copy / name).write_bytes(damage)
            with pytest.raises(BundleError, match=name):
                Runtime(micro_copy)
        (micro_copy / name).write_bytes(content)


def test_a_newer_format_asks_for_an_upgrade(micro_copy):
    manifest = json.loads((micro_copy / "manifest.json").read_text())
    (micro_copy / "manifest.json").write_text(json.dumps(manifest | {"format": 2}))
    with pytest.raises(BundleError, match=r"format 2.*Upgrade"):
        Bundle(micro_copy)


def test_a_bundle_replaced_under_a_runtime_is_not_mixed_with_it(micro_copy):
    Runtime(micro_copy, device="cpu").close()
    with Runtime(micro_copy, device="cpu") as runtime:
        export(micro_checkpoint(seed=1), micro_copy)
        with pytest.raises(BundleError, match="changed since"):
            runtime.predict(picture(9, 9))


def test_a_bundles_reference_exports_to_the_same_bundle(stretched, standin_bundle, tmp_path):
    for bundle in map(Bundle, (stretched, standin_bundle)):
        manifest = export(load_checkpoint(bundle.path / "reference.safetensors"), tmp_path / "again")
        assert (manifest.feed, manifest.standin) == (bundle.manifest.feed, bundle.manifest.standin)
        assert Bundle(tmp_path / "again").identity == bundle.identity


def test_a_bundle_holds_no_path_of_this_machine(micro):
    for content in contents(micro).values():
        assert not any(str(path).encode() in content for path in (ROOT, micro.parent, torch.__path__[0]))


def test_the_only_bundle_is_the_default(micro, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BundleError, match="imlvit-deploy export"):
        find_bundle(None)
    for name in ("one", ".two.partial"):
        shutil.copytree(micro, tmp_path / "engines" / name)
    assert find_bundle(None).name == "one"
    shutil.copytree(micro, tmp_path / "engines/two")
    with pytest.raises(BundleError, match=r"--bundle.*one.*two"):
        find_bundle(None)
