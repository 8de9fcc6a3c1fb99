"""What the names of a data set's files and folders say about them. Letter case and Unicode form never matter."""

import re
import unicodedata
from pathlib import PurePosixPath

MASK_FOLDER = re.compile(r"gt|masks?|edge_?masks?|.*ground[ _-]?truths?")
MASK_ENDING = r"[_.-](?:gt|mask|edgemask)"
SHARED_MASK_FOLDER = re.compile(r"forged_jpeg\d+")
"""AutoSplice's folders, in which `<id>_0` and `<id>_1` have the same mask."""


def folded(name: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", name).casefold())


class MaskNames:
    """The stems that tie a mask to its image. `suffix` is the user's own ending for masks, beside the usual ones."""

    def __init__(self, suffix: str | None = None) -> None:
        own = f"{re.escape(str(folded(suffix)))}|" if suffix else ""
        self._ending = re.compile(f"(?:{own}{MASK_ENDING})$")

    def without_ending(self, stem: str) -> str:
        return self._ending.sub("", stem)

    def suggests_a_mask(self, name: str) -> bool:
        file = folded(name)
        return self.without_ending(file.stem) != file.stem or bool(MASK_FOLDER.fullmatch(file.parent.name))

    def image_stems(self, mask_stem: str) -> set[str]:
        """The stems that the image of this mask may have."""
        stems = {mask_stem, self.without_ending(mask_stem)}
        if coverage := re.fullmatch(r"(\d+)forged", self.without_ending(mask_stem)):
            stems.add(f"{coverage[1]}t")
        if cocoglide := re.fullmatch(r".+_(\d+)_mask", mask_stem):
            stems.add(f"glide_inpainting_val2017_{cocoglide[1]}_up")
        return stems
