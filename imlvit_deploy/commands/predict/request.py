"""What a run was asked to do, and what came of it."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from imlvit_deploy.bundle.folder import Bundle
from imlvit_deploy.model.config import THRESHOLD, Large
from imlvit_deploy.system.files import digest

Status = Literal["done", "reused", "failed", "passed over"]


@dataclass(frozen=True)
class Request:
    output: Path
    bundle: Path | None = None
    probabilities: bool = False
    overlay: bool = False
    large: Large = "shrink"
    threshold: float = THRESHOLD
    precision: Literal["auto", "fp32"] = "auto"
    backend: str = "auto"
    device: str = "auto"
    threads: int | None = None
    ray: str | None = None
    """A cluster's address, or "local" for a Ray of our own."""
    rescore: bool = False
    allow_standin: bool = False

    @property
    def kinds(self) -> set[str]:
        """The files that are wanted for each image."""
        wanted = {"mask": True, "probability": self.probabilities, "overlay": self.overlay}
        return {kind for kind in wanted if wanted[kind]}

    @property
    def runtime_options(self) -> dict[str, Any]:
        names = ("backend", "device", "threads", "large", "threshold", "precision", "allow_standin")
        return {name: getattr(self, name) for name in names}

    def settings(self, bundle: Bundle) -> str:
        """Stands for everything here that changes a result."""
        options: list[object] = [self.large, self.backend, self.device]
        # Version 0.1 had neither option. Its results hold for their defaults.
        if (self.threshold, self.precision) != (THRESHOLD, "auto"):
            options += [self.threshold, self.precision]
        return digest(bundle.identity, options)


@dataclass
class Summary:
    """The terminal and the report both count from this."""

    request: Request
    bundle: Bundle
    statuses: dict[str, Status] = field(default_factory=dict)
    """By the name of the line. Any other line in the folder is from an earlier run."""
    unscored: int = 0
    """How many of the reused results have no score."""

    @property
    def counts(self) -> Counter[Status]:
        return Counter(self.statuses.values())

    def names(self, status: Status) -> list[str]:
        return [name for name in self.statuses if self.statuses[name] == status]
