"""Reading folders whose roles are known: of images, of masks and of authentic photos."""

from pathlib import Path

from imlvit_deploy.commands.evaluate.data.dataset import Dataset, Sample
from imlvit_deploy.commands.evaluate.data.names import MASK_FOLDER, SHARED_MASK_FOLDER, MaskNames, folded
from imlvit_deploy.commands.evaluate.data.pairing import Files, pair, set_aside
from imlvit_deploy.commands.predict.discover import discover
from imlvit_deploy.errors import InputError


def add_tampered(
    dataset: Dataset, images_folder: Path, masks_folder: Path | None, names: MaskNames, authentic: list[Path]
) -> None:
    """Without a folder of their own, the masks are among the images. The `authentic` folders may lie inside either."""
    if masks_folder and masks_folder.resolve() == images_folder.resolve():
        masks_folder = None
    folders = [folder for folder in (images_folder, masks_folder, *authentic) if folder]
    files = _find(images_folder, folders)
    masks = _find(masks_folder, folders) if masks_folder else None
    images, masks_among_images = _split(files, masks, names)
    share_masks = bool(SHARED_MASK_FOLDER.fullmatch(images_folder.name.casefold()))
    if masks is None:
        pair(dataset, images, masks_among_images, names, share_masks)
    else:
        pair(dataset, images, masks, names, share_masks)
        set_aside(dataset, masks_among_images)


def add_authentic(dataset: Dataset, folder: Path, names: MaskNames) -> None:
    """Add the folder's photos, bar any file that the set already has in some role."""
    images, masks = _split(_find(folder, []), {}, names)
    known = {path.resolve() for path in dataset.files()}
    for path, name in images.items():
        if path.resolve() not in known:
            dataset.samples.append(Sample(f"{folder.absolute().name}/{name}", path, None))
    dataset.other_files += masks


def _find(folder: Path, others: list[Path]) -> Files:
    """The image files below a folder, leaving those of any other folder inside it to that one."""
    if not folder.is_dir():
        raise InputError(f"There is no folder at {folder}.")
    root = folder.resolve()
    inner = [other for other in map(Path.resolve, others) if root in other.parents]
    found = {Path(path): name for path, name in discover([folder]).images.items()}
    return {path: name for path, name in found.items() if not any(path.is_relative_to(other) for other in inner)}


def _split(files: Files, masks_elsewhere: Files | None, names: MaskNames) -> tuple[Files, Files]:
    """Tell the images of a folder from the masks among them.

    Where masks are kept elsewhere, `face_mask.jpg` is a photo, unless there is a `face` and it has no mask of its own.
    """
    stems = {folded(name).stem for name in files.values()}
    with_own_mask = {names.without_ending(folded(name).stem) for name in (masks_elsewhere or {}).values()}
    images, masks = {}, {}
    for path, name in files.items():
        file = folded(name)
        base = names.without_ending(file.stem)
        named_as_mask = base != file.stem and (masks_elsewhere is None or base in stems)
        in_mask_folder = any(MASK_FOLDER.fullmatch(part) for part in file.parent.parts)
        if (named_as_mask or in_mask_folder) and file.stem not in with_own_mask:
            masks[path] = name
        else:
            images[path] = name
    return images, masks
