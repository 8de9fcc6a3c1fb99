"""Small data sets, all with the same region as truth."""

import numpy as np

from imlvit_deploy.commands.evaluate.data.sources import read_datasets
from tests.support import picture, save

TRUTH = np.zeros((60, 80), bool)
TRUTH[10:40, 16:64] = True
MASK = TRUTH * np.uint8(255)


def touch(root, *names):
    """Pairing goes by names alone, so these files need no content."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read_one(path=None, **folders):
    (dataset,) = read_datasets([path] if path else [], **folders)
    return dataset


def pairs_of(dataset, root):
    """Each sample's image and mask, as paths below `root`."""

    def below(path):
        return path and path.resolve().relative_to(root.resolve()).as_posix()

    pairs = {below(sample.image): below(sample.mask) for sample in dataset.samples}
    assert len(pairs) == len(dataset.samples)
    return pairs


def write_set(root, tampered=(0, 1), authentic=(), mask=MASK):
    """The authors' layout, with an image for each seed."""
    for seed in tampered:
        save(root / f"Tp/{seed}.png", picture(*TRUTH.shape, seed))
        save(root / f"Gt/{seed}_gt.png", mask)
    for seed in authentic:
        save(root / f"Au/{seed}.png", picture(*TRUTH.shape, seed))
    return root
