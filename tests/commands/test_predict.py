"""The predict command."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from urllib.parse import unquote_to_bytes

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from imlvit_deploy.commands.predict.naming import assign_names
from imlvit_deploy.commands.predict.outputs import describe
from imlvit_deploy.runtime.result import Result
from tests.support import orientation_tag, picture, results, save


@pytest.fixture
def predict(cli, micro, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, output="out", bundle=micro):
        return cli("predict", *arguments, "--output", output, "--bundle", bundle, "--device", "cpu")

    return run


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(["a/b.jpg", "a/b.png", "c.JPG"]):
        save(tmp_path / "in" / name, picture(60 + 50 * seed, 90, seed))
    return tmp_path / "in"


def counts(done):
    return tuple(map(int, re.search(r"(\d+) done, (\d+) reused, (\d+) failed", done.out).groups()))


def test_outputs_mirror_the_folder(predict, photos, runtime, tmp_path):
    save(photos / "side.png", picture(40, 200), exif=orientation_tag(8))
    (photos / "notes.txt").write_text("BMW parts")
    (photos / "._c.JPG").write_bytes(b"\0\5\26\7")
    done = predict("in", "--probabilities", "--overlay")
    assert (done.code, counts(done)) == (0, (4, 0, 0)) and "Passed over 2 files" in done.out
    out = tmp_path / "out"
    assert {name: line["fit"] for name, line in results(out).items()} == {
        "a/b.jpg": "pad",
        "a/b.png": "pad",
        "c.JPG": "shrink",
        "side.png": "shrink",
    }
    for name, line in results(out).items():
        expected = runtime.predict(photos / name)
        assert np.array_equal(Image.open(out / f"{name}.mask.png"), expected.mask * 255)
        assert np.array_equal(np.load(out / f"{name}.probability.npy"), expected.probability)
        assert (
            Image.open(out / f"{name}.overlay.jpg").size == (line["width"], line["height"]) == expected.mask.shape[::-1]
        )
        assert (line["tampered_fraction"], line["max_probability"]) == (
            expected.mask.mean(),
            expected.probability.max(),
        )
        assert line["path"] == str(photos / name)


def test_regions_are_boxed_largest_first():
    probability = np.zeros((20, 30), np.float32)
    probability[1:3, 2:5], probability[10:20, 25:30] = 0.9, 0.6
    assert describe(Result(probability, "pad"))["regions"] == [
        {"x": 25, "y": 10, "width": 5, "height": 10, "pixels": 50},
        {"x": 2, "y": 1, "width": 3, "height": 2, "pixels": 6},
    ]


def test_bad_files_are_reported_and_the_rest_go_on(predict, photos, tmp_path):
    (photos / "a/empty.jpg").touch()
    (photos / "broken link.png").symlink_to("nowhere")
    save(photos / ("n" * 251 + ".png"), picture(9, 9))
    done = predict("in", "absent.jpg")
    assert (done.code, counts(done)) == (1, (3, 0, 4))
    errors = {name[:12]: line.get("error") for name, line in results(tmp_path / "out").items()}
    assert (
        "empty" in errors["a/empty.jpg"] and "No such file" in errors["absent.jpg"] and "too long" in errors["n" * 12]
    )
    assert "empty.jpg" in done.err


def test_a_result_is_reused_only_for_the_same_file_bundle_and_options(predict, photos, stretched, tmp_path):
    assert counts(predict("in")) == (3, 0, 0)
    assert counts(predict("in")) == (0, 3, 0)
    before = (photos / "a/b.png").stat()
    save(photos / "a/b.png", picture(110, 90, 9))
    os.utime(photos / "a/b.png", ns=(before.st_atime_ns, before.st_mtime_ns))
    (tmp_path / "out/c.JPG.mask.png").write_bytes(b"damaged")
    assert counts(predict("in")) == (2, 1, 0)
    assert counts(predict("in", "--overlay")) == (3, 0, 0)
    assert counts(predict("in")) == (0, 3, 0)
    overlay = (tmp_path / "out/c.JPG.overlay.jpg").read_bytes()
    assert counts(predict("in", "--large", "tile")) == (3, 0, 0)
    assert (tmp_path / "out/c.JPG.overlay.jpg").read_bytes() != overlay
    assert counts(predict("in", bundle=stretched)) == (3, 0, 0)
    photos.rename(tmp_path / "moved")
    assert counts(predict("moved", bundle=stretched)) == (0, 3, 0)
    assert results(tmp_path / "out")["c.JPG"]["path"] == str(tmp_path / "moved/c.JPG")


def test_a_file_that_went_bad_loses_its_old_mask(predict, photos, tmp_path):
    predict("in")
    (photos / "c.JPG").write_bytes(b"junk")
    assert counts(predict("in")) == (0, 2, 1)
    assert not (tmp_path / "out/c.JPG.mask.png").exists()


def test_inputs_of_one_name_keep_apart_within_and_across_runs(predict, runtime, tmp_path):
    for seed, folder in enumerate("xyz"):
        save(tmp_path / folder / "p.png", picture(50, 50, seed))
    assert counts(predict("x", "y/p.png", "x/p.png")) == (2, 0, 0)
    assert counts(predict("z", "y")) == (1, 1, 0)
    lines = results(tmp_path / "out")
    assert list(lines) == ["p.png", "p.png~2", "p.png~3"]
    for line in lines.values():
        mask = Image.open(tmp_path / "out" / line["outputs"]["mask"]["file"])
        assert np.array_equal(mask, runtime.predict(line["path"]).mask * 255)


@given(st.lists(st.sampled_from(["a", "a~2", "a~3", "A", "b/a"]), max_size=8), st.integers(0, 8))
def test_names_are_unique_and_stable(tmp_path, wanted, first):
    images = {f"/absent/{index}": name for index, name in enumerate(wanted)}
    earlier = dict(assign_names(dict(list(images.items())[:first]), {}, tmp_path))
    names = dict(assign_names(dict(reversed(images.items())), earlier, tmp_path))
    assert len(set(names.values())) == len(images) and earlier.items() <= names.items()


def test_outputs_are_never_read_back(predict, photos):
    (photos / "a/loop").symlink_to(photos)
    assert counts(predict("in", "--overlay", output="in/out")) == (3, 0, 0)
    assert counts(predict("in", output="in/out")) == (0, 3, 0)
    assert counts(predict("in", output="elsewhere")) == (3, 0, 0)


def test_no_input_and_no_file_of_the_users_is_overwritten(predict, photos, tmp_path):
    truth = save(photos / "c.JPG.mask.png", picture(9, 9)).read_bytes()
    assert "can't be an input" in predict("in", output="in").err
    assert "would be left out" in predict("in", output="in/a").err
    assert counts(predict("in/c.JPG", "in/c.JPG.mask.png", output="in")) == (2, 0, 0)
    assert counts(predict("in/a/b.png", "in/a/b.jpg", output="in/a")) == (2, 0, 0)
    assert (photos / "c.JPG.mask.png").read_bytes() == truth
    for name, content in [("results.jsonl", '{"mine": 1}\n'), ("results.jsonl", "mine"), ("report.html", "mine")]:
        shutil.rmtree("mine", ignore_errors=True)
        (tmp_path / "mine").mkdir()
        (tmp_path / "mine" / name).write_text(content)
        assert "not" in predict("in/c.JPG", output="mine").err
        assert (tmp_path / "mine" / name).read_text() == content


def test_a_file_of_the_users_at_an_outputs_name_is_kept(predict, photos):
    truth = save(photos / "c.JPG.mask.png", picture(9, 9)).read_bytes()
    assert counts(predict("in/c.JPG", output="in")) == (1, 0, 0)
    assert (photos / "c.JPG.mask.png").read_bytes() == truth
    assert counts(predict("in/c.JPG", "in/c.JPG~2.mask.png", output="in")) == (0, 1, 0)
    assert list(results(photos)) == ["c.JPG~2"]


def test_one_run_at_a_time(predict, photos, tmp_path):
    predict("in")
    with FileLock(tmp_path / "out/.imlvit-deploy/lock"):
        assert "Another run" in predict("in").err


def test_a_killed_run_is_finished_by_the_next(predict, micro, tmp_path):
    for seed in range(150):
        save(tmp_path / f"in/{seed}.png", picture(40, 40, seed))
    arguments = ["predict", "in", "--output", "out", "--bundle", micro, "--device", "cpu"]
    ledger = tmp_path / "out/results.jsonl"
    with subprocess.Popen([sys.executable, "-m", "imlvit_deploy", *arguments]) as job:
        while job.poll() is None and not (ledger.exists() and ledger.stat().st_size > 10_000):
            time.sleep(0.005)
        job.kill()
    assert job.returncode == -signal.SIGKILL
    finished = ledger.read_bytes().count(b"\n")
    with ledger.open("ab") as file:
        file.write(b'{"path": "/cut sho')
    assert counts(predict("in")) == (150 - finished, finished, 0)
    predict("in", output="whole")
    assert ledger.read_bytes() == (tmp_path / "whole/results.jsonl").read_bytes()
    assert len(list((tmp_path / "out").iterdir())) == 150 + 3


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.names, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        if self.lasttag == "bdi" and data.endswith(".png"):
            self.names.append(data)


def test_the_report_is_ranked_self_contained_and_keeps_names_as_text(predict, tmp_path):
    names = [
        "<script>alert(1)<.png",
        'q"uote & <img src=x>.png',
        "javascript:x#%20.png",
        "صورة.png",
        os.fsdecode(b"\xe9.png"),
    ]
    for seed, name in enumerate(names):
        save(tmp_path / "in" / name, picture(50, 60, seed))
    (tmp_path / "in/<b>\x1b[2Jbad.png").touch()
    done = predict("in")
    assert counts(done) == (5, 0, 1) and "\x1b" not in done.err
    text = (tmp_path / "out/report.html").read_text()
    page, lines = Page(text), results(tmp_path / "out")
    ranked = sorted(names, key=lambda name: -lines[name]["tampered_fraction"])
    assert page.names[1:] == [name.encode(errors="backslashreplace").decode() for name in ranked]
    assert page.tags.count("img") == 5 and not {"script", "b"} & set(page.tags) and str(tmp_path) not in text
    for link in page.links:
        assert link.startswith("data:image/jpeg") or (tmp_path / "out" / os.fsdecode(unquote_to_bytes(link))).is_file()


def test_stand_in_weights_are_refused_before_anything_is_written(predict, photos, standin_bundle, tmp_path):
    assert "--allow-standin" in predict("in", bundle=standin_bundle).err
    assert not (tmp_path / "out").exists()
    assert "detect nothing" in predict("in", "--allow-standin", bundle=standin_bundle).out
    assert "detect nothing" in (tmp_path / "out/report.html").read_text()
