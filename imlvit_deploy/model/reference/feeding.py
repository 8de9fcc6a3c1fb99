"""Deciding how a model is fed, from the user's options and the checkpoint's record. What is unknown is asked for."""

from dataclasses import dataclass

from imlvit_deploy.errors import InputError
from imlvit_deploy.model.config import PATCH, Feed
from imlvit_deploy.model.reference.state import CANVAS_RULE, CANVASES
from imlvit_deploy.model.reference.training import Record

AUTHORS_CANVAS = 1024


@dataclass(frozen=True)
class Choices:
    """The user's options. Each overrides what the checkpoint records."""

    feed: Feed | None = None
    canvas: int | None = None
    longest_side: int | None = None
    weights: str | None = None
    """Which copy of the model to take, where the file has several."""

    def __post_init__(self) -> None:
        if self.canvas is not None and self.canvas not in CANVASES:
            raise InputError(f"--canvas must be {CANVAS_RULE}, not {self.canvas}.")
        if self.longest_side is not None and self.longest_side < PATCH:
            raise InputError(f"--longest-side must be at least {PATCH}, not {self.longest_side}.")


class Feeding:
    """The decision. It holds only if `questions` is empty."""

    def __init__(self, record: Record, choices: Choices, tensors_canvas: int) -> None:
        self.remarks: list[str] = []
        self.questions: list[str] = []
        self.canvas = self._canvas(record, choices.canvas, tensors_canvas)
        assume_padding = record.authors_layout and self.canvas == tensors_canvas == AUTHORS_CANVAS
        self.feed = self._feed(record, choices.feed, assume_padding)
        self.longest_side = self._longest_side(record, choices.longest_side)

    def _canvas(self, record: Record, chosen: int | None, tensors_canvas: int) -> int:
        sizes = " and ".join(map(str, sorted(record.sizes)))
        sides = {side for size in record.sizes for side in size}
        if chosen:
            if sides and chosen not in sides:
                self.remarks.append(f"The checkpoint records images of {sizes}; --canvas {chosen} overrides that.")
            return chosen
        if not sides and record.forensichub:
            self.questions.append(
                "It is laid out as ForensicHub's are, which do not record the size that the model was trained at. "
                "Pass --canvas N with the image_size of its training configuration. ForensicHub's own "
                "configurations use --canvas 224 or --canvas 256, with --feed stretch."
            )
        if sides <= {tensors_canvas}:
            return tensors_canvas
        side, *other_sides = sides
        if record.size_beside_feed and not other_sides and side in CANVASES:
            self.remarks.append(
                f"The canvas is {side}, the size that the checkpoint records. Its position tables were resized "
                f"from {tensors_canvas}, as they were in training."
            )
            return side
        self.questions.append(
            f"It records images of {sizes}, but its tensors are for a canvas of {tensors_canvas}. "
            f"Pass --canvas N with the side of the model's input in training, {CANVAS_RULE}."
        )
        return tensors_canvas

    def _feed(self, record: Record, chosen: Feed | None, assume_padding: bool) -> Feed | None:
        if chosen == "stretch" and record.forensichub:
            self.remarks.append("Images are stretched with Pillow's bicubic filter, as in ForensicHub's training sets.")
            return "stretch-bicubic"
        if chosen:
            if record.feeds and chosen not in record.feeds:
                self.remarks.append(f"The checkpoint records another feed; --feed {chosen} overrides that.")
            return chosen
        if len(record.feeds) == 1:
            return next(iter(record.feeds))
        if assume_padding and not record.feeds:
            self.remarks.append(
                "Padding is assumed: the checkpoint records no feed, and is laid out as the authors' are, who pad. "
                "If it was trained on stretched images, export it with --feed stretch."
            )
            return "pad"
        problem = "It records both padding and stretching." if record.feeds else "It does not record its feed."
        self.questions.append(
            f"{problem} Pass --feed pad if its training images were padded to the canvas, or --feed stretch if they "
            "were resized to it."
        )
        return None

    def _longest_side(self, record: Record, chosen: int | None) -> int | None:
        """None where photos are shrunk only as far as the canvas needs."""
        if chosen and self.feed not in ("pad", None):
            raise InputError("--longest-side is for a model that is fed by padding, and this one is fed by stretching.")
        if chosen and chosen > self.canvas:
            raise InputError(f"--longest-side can't be more than the canvas, {self.canvas}, but is {chosen}.")
        side = chosen or record.longest_side
        return side if side and side < self.canvas and self.feed == "pad" else None
