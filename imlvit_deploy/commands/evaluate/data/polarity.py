"""Settling whether each data set's masks show what was tampered with in white or in black."""

from collections.abc import Sequence

from imlvit_deploy.commands.evaluate.data.dataset import Dataset, Polarity
from imlvit_deploy.commands.evaluate.data.truth import looks_inverted
from imlvit_deploy.errors import InputError

POLARITIES: dict[str, Polarity] = {"white": "white", "black": "black"}


def settle_polarity(datasets: Sequence[Dataset], choices: Sequence[str]) -> None:
    """Apply choices such as "black" and "NAME=black", and stop at a set that looks inverted.

    A choice for several sets at once may well be wrong for one of them, so only a set's own choice spares it the check.
    """
    chosen: dict[str, Polarity] = {}
    for choice in choices:
        name, _, colour = choice.rpartition("=")
        if colour not in POLARITIES:
            raise InputError(f"--tampered takes white, black, NAME=white or NAME=black, not {choice}.")
        if name and all(dataset.name != name for dataset in datasets):
            known = ", ".join(dataset.name for dataset in datasets)
            raise InputError(f"--tampered names {name}, but the data sets are: {known}.")
        chosen[name] = POLARITIES[colour]

    for dataset in datasets:
        dataset.polarity = chosen.get(dataset.name) or chosen.get("") or dataset.polarity
        is_own_choice = dataset.name in chosen or (len(datasets) == 1 and "" in chosen)
        if not is_own_choice and looks_inverted(dataset):
            other = "black" if dataset.polarity == "white" else "white"
            option = "--tampered " if len(datasets) == 1 else f"--tampered {dataset.name}="
            raise InputError(
                f"Most masks of {dataset.name} cover most of their image when {dataset.polarity} is read as tampered. "
                f"If {other} is tampered there, pass {option}{other}. "
                f"If the edits really are that large, pass {option}{dataset.polarity}."
            )
