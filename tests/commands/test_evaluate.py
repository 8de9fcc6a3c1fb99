import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score, roc_auc_score

from imlvit_deploy import InputError
from imlvit_deploy.commands.evaluate.dataset import read_dataset, read_truth
from imlvit_deploy.commands.evaluate.metrics import score
from imlvit_deploy.model.edges import edge_band
from tests.support import orientation_tag, picture, save

TRUTH = np.zeros((60, 80), bool)
TRUTH[10:40, 16:64] = True
MASK = TRUTH * np.uint8(255)


@given(st.integers(0, 10**6), st.sampled_from([2, 5, 1000]))
def test_metrics_agree_with_scikit_learn(seed, levels):
    random = np.random.default_rng(seed)
    probability = (random.integers(0, levels + 1, TRUTH.shape) / levels).astype(np.float32)
    truth = np.roll(TRUTH, random.integers(0, 60, 2), (0, 1))
    mask, band, scores = probability > 0.5, edge_band(truth), score(probability, truth)
    assert scores["f1"] == pytest.approx(f1_score(truth.ravel(), mask.ravel()))
    assert scores["iou"] == pytest.approx(jaccard_score(truth.ravel(), mask.ravel()))
    assert scores["auc"] == pytest.approx(roc_auc_score(truth.ravel(), probability.ravel()))
    assert scores["edge_f1"] == pytest.approx(f1_score(truth[band], mask[band]))


def test_undefined_metrics_are_absent_not_zero():
    whole = score(np.zeros((9, 9), np.float32), np.ones((9, 9), bool))
    assert (whole["f1"], whole["auc"], whole["edge_f1"]) == (0, None, None)


def test_pairing_is_by_name(tmp_path):
    pairs = {"b.jpg": "b_gt.png", "C.TIF": "c_edgemask.jpg", "12t.tif": "12forged.tif", "1t.tif": "1forged.tif"}
    pairs |= {"x/d.png": "x/d_mask.png", "y/d.png": "y/d_mask.png", "deep/e.jpg": "e.png", "f.jpg": "f.jpg.png"}
    for name in (*pairs, "a.jpg", "z/d.png", "two.jpg", "same.jpg", "same.tif"):
        save(tmp_path / "Tp" / name, MASK)
    for name in (*pairs.values(), "spare_gt.png", "two_gt.png", "two_mask.png", "same_gt.png"):
        save(tmp_path / "gt" / name, MASK)
    dataset = read_dataset(tmp_path)
    assert {sample.name: sample.mask.relative_to(tmp_path / "gt").as_posix() for sample in dataset.samples} == pairs
    left_out = dict.fromkeys(["a.jpg", "z/d.png"], "no mask") | dict.fromkeys(
        ["two.jpg", "same.jpg", "same.tif"], "ambiguous"
    )
    assert {item.image: item.kind for item in dataset.skipped} == left_out
    assert dataset.unused_masks == ["spare_gt.png"]


def test_masks_as_data_sets_store_them(tmp_path):
    columbia = np.where(TRUTH[..., None], np.uint8([0, 200, 0]), np.uint8([200, 0, 0]))
    assert (read_truth(save(tmp_path / "edgemask.jpg", columbia)) != TRUTH).mean() < 0.002
    for mask in (
        MASK,
        TRUTH,
        TRUTH.astype(np.uint8),
        TRUTH * np.uint16(65535),
        np.where(TRUTH, 128, 127).astype(np.uint8),
    ):
        assert np.array_equal(read_truth(save(tmp_path / "mask.png", mask)), TRUTH)
    with pytest.raises(InputError, match="white on black"):
        read_truth(save(tmp_path / "red.png", TRUTH[..., None] * np.uint8([255, 0, 0])))


@pytest.mark.parametrize(
    ("text", "cause"), [("[", "not valid JSON"), ("{}", "must be a list"), ('[["a.png"]]', "Entry 1")]
)
def test_a_wrong_list_is_named(tmp_path, text, cause):
    (tmp_path / "list.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_dataset(tmp_path / "list.json")


@pytest.mark.parametrize("listed", [False, True])
def test_the_command(cli, micro, runtime, tmp_path, listed):
    names = ["a", "no-mask", "transposed", "turned", "z"]
    for seed, name in enumerate(names):
        save(tmp_path / f"Tp/{name}.png", picture(60, 80, seed), exif=orientation_tag(6 if name == "turned" else 1))
        if name != "no-mask":
            save(tmp_path / f"Gt/{name}_gt.png", MASK.T if name == "transposed" else MASK)
    save(tmp_path / "Au/real.png", picture(60, 80, 9))
    rows = [[f"Tp/{name}.png", f"Gt\\{name}_gt.png"] for name in names] + [["Au/real.png", "Negative"]]
    (tmp_path / "list.json").write_text(json.dumps(rows), encoding="utf-8-sig")
    source = tmp_path / "list.json" if listed else tmp_path
    done = cli("evaluate", source, "--bundle", micro, "--json", tmp_path / "r.json", "--reference", "--device", "cpu")
    assert done.code == 0 and "no-mask.png" in done.out and "mask is 60x80 and the image 80x60" in done.out
    report = json.loads((tmp_path / "r.json").read_text())
    each = [f1_score(TRUTH.ravel(), runtime.predict(picture(60, 80, seed)).mask.ravel()) for seed in (0, 3, 4)]
    assert [image["f1"] for image in report["images"]] == pytest.approx([*each, None])
    assert report["f1"] == pytest.approx(np.mean(each))
    assert report["authentic_flagged_area"] == runtime.predict(picture(60, 80, 9)).mask.mean()
    assert report["counts"] == {"tampered": 3, "authentic": 1, "no mask": 1, "wrong size": 1}
    assert abs(report["reference"]["change"]["f1"]) < 1e-3 and 0 < report["reference"]["parity"]["largest"] < 1e-4
    assert Image.open(tmp_path / "r.worst.png").width > 4 * 80
    assert (
        "overwrite an input"
        in cli("evaluate", tmp_path / "list.json", "--bundle", micro, "--json", tmp_path / "list.json").err
    )
