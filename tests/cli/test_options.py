import os
import shutil

import pytest
import typer
from typer.testing import CliRunner

from imlvit_deploy import InputError
from imlvit_deploy.cli.options import PrecisionOption, ThresholdOption, check_writable
from imlvit_deploy.system.files import write_json
from tests.support import ROOT, picture, save


@pytest.fixture
def bundle(tmp_path):
    shutil.unpack_archive(ROOT / "tests/frozen/format1.tar.xz", tmp_path / "frozen", filter="data")
    return next(tmp_path.rglob("manifest.json")).parent


def run(*arguments):
    app = typer.Typer()

    @app.command()
    def show(threshold: ThresholdOption = 0.5, precision: PrecisionOption = "auto"):
        print(threshold, precision)

    return CliRunner().invoke(app, arguments)


def test_threshold_and_precision_are_passed_on():
    assert run().output == "0.5 auto\n"
    assert run("--threshold", "0.01", "--precision", "fp32").output == "0.01 fp32\n"


@pytest.mark.parametrize("value", ["0", "1", "-0.5", "50", "nan", "inf"])
def test_a_threshold_is_strictly_between_0_and_1(value):
    assert run("--threshold", value).exit_code == 2


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_refused_under_any_name(tmp_path, link):
    listing, other = tmp_path / "list.json", tmp_path / "other.json"
    write_json(listing, {"first": "folder"})
    link(listing, other)
    for path, source in [(listing, listing), (other, listing), (listing, other)]:
        with pytest.raises(InputError, match="overwrite an input"):
            check_writable(path, tmp_path / "absent", source)


def test_the_files_of_any_bundle_are_refused(bundle, tmp_path):
    (tmp_path / "folder-link").symlink_to(bundle)
    (tmp_path / "file-link.json").symlink_to(bundle / "manifest.json")
    links = [tmp_path / "folder-link/manifest.json", tmp_path / "file-link.json"]
    for path in [*bundle.iterdir(), bundle / "engines/record.json", *links]:
        with pytest.raises(InputError, match="would change the bundle"):
            check_writable(path)
    check_writable(bundle / "bench.json")


def test_the_manifest_of_a_later_format_is_refused(tmp_path):
    write_json(tmp_path / "manifest.json", {"kind": "imlvit-deploy bundle", "format": 99})
    with pytest.raises(InputError, match="would change the bundle"):
        check_writable(tmp_path / "manifest.json")


@pytest.mark.parametrize(
    "content", [b"\xff\xd8\xff\xe0", b"PK\x03\x04", b"notes", b'[["a.jpg", "Negative"]]', b'{"a": 1}\n{"a": 2}\n']
)
@pytest.mark.parametrize("kind", ["json", "png", "html"])
def test_a_file_of_another_kind_is_refused_whatever_its_name(tmp_path, content, kind):
    (tmp_path / f"file.{kind}").write_bytes(content)
    with pytest.raises(InputError, match=f"not an earlier {kind.upper()} result"):
        check_writable(tmp_path / f"file.{kind}", kind=kind)


def test_only_an_earlier_result_or_an_empty_file_is_replaced(tmp_path):
    figures, image, empty = tmp_path / "figures.txt", save(tmp_path / "worst.png", picture(8, 8)), tmp_path / "empty"
    write_json(figures, {"f1": float("nan")})
    empty.touch()
    for path, kind in [(figures, "json"), (image, "png"), (empty, "json"), (tmp_path / "new/a.json", "json")]:
        check_writable(path, tmp_path, kind=kind)
    for path, kind in [(figures, "png"), (image, "json"), (tmp_path, "json")]:
        with pytest.raises(InputError, match="Choose another name"):
            check_writable(path, kind=kind)
