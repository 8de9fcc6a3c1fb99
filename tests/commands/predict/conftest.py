import pytest

from tests.support import picture, save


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
