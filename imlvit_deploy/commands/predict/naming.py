"""Giving each input outputs of its own, in this run and across runs into one folder."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from imlvit_deploy.commands.predict import STATE
from imlvit_deploy.commands.predict.outputs import SUFFIXES, written_here


def assign_names(images: Mapping[str, str], earlier: Mapping[str, str], output: Path) -> Iterator[tuple[str, str]]:
    """(path, name) for each image. Both mappings go from a path to a name. A name that is taken gets `~2`, `~3`..."""
    ignores_case = (output / STATE.upper()).exists()

    def folded(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold() if ignores_case else name

    # An earlier input that has gone gives up its name, so a folder that was moved keeps its results.
    taken = {folded(name) for path, name in earlier.items() if path in images or os.path.lexists(path)}

    def free(name: str) -> bool:
        if folded(name) in taken:
            return False
        return written_here(output, name) or not any(
            os.path.lexists(output / (name + end)) for end in SUFFIXES.values()
        )

    copies: dict[str, int] = {}
    for path, wanted in images.items():
        name = earlier.get(path)
        if name is None:
            name = wanted
            while not free(name):
                copies[wanted] = copies.get(wanted, 1) + 1
                name = f"{wanted}~{copies[wanted]}"
            taken.add(folded(name))
        yield path, name
