"""The `predict` command's options and printing."""

import re
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

from imlvit_deploy.cli.console import notice, progress, say
from imlvit_deploy.cli.options import (
    BackendOption,
    BundleOption,
    DeviceOption,
    LargeOption,
    PrecisionOption,
    StandinOption,
    ThreadsOption,
    ThresholdOption,
)
from imlvit_deploy.model.config import THRESHOLD

RAY_ADDRESS = re.compile(r"auto|local|\w+://.+|[\w.\[\]:-]+:\d+")
NAMED_EXAMPLES = 3


class OptionalRayAddress(TyperCommand):
    """Typer has no options with optional values, so a `--ray` with no address after it gets `local`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], ""]
        filled = [
            "--ray=local" if word == "--ray" and not RAY_ADDRESS.fullmatch(after) else word
            for word, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, filled)


def predict(
    paths: Annotated[list[Path], Argument(metavar="PATH...", readable=False, help="Images, and folders to search.")],
    output: Annotated[Path, Option(metavar="DIR", help="Where masks, results.jsonl and report.html go.")],
    bundle: BundleOption = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Also write float32 .npy files.")] = False,
    overlay: Annotated[bool, Option("--overlay", help="Also write heat maps on the photos.")] = False,
    large: LargeOption = "shrink",
    threshold: ThresholdOption = THRESHOLD,
    precision: PrecisionOption = "auto",
    backend: BackendOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    ray: Annotated[str | None, Option(metavar="[ADDRESS]", help="Run on Ray: a cluster's, or a local one.")] = None,
    rescore: Annotated[bool, Option("--rescore", help="Redo the results of version 0.1, which have no score.")] = False,
    allow_standin: StandinOption = False,
) -> None:
    """Write a mask for each image, and a report. Run it again to finish what is left."""
    from imlvit_deploy.bundle.folder import STANDIN_NOTICE
    from imlvit_deploy.commands.predict import REPORT
    from imlvit_deploy.commands.predict.job import find_inputs, run_job
    from imlvit_deploy.commands.predict.request import Request

    request = Request(
        output=output,
        bundle=bundle,
        probabilities=probabilities,
        overlay=overlay,
        large=large,
        threshold=threshold,
        precision=precision,
        backend=backend,
        device=device,
        threads=threads,
        ray=ray,
        rescore=rescore,
        allow_standin=allow_standin,
    )
    found = find_inputs(paths, output)
    with progress(len(found.images)) as advance:
        summary = run_job(found, request, on_image=advance, on_error=partial(say, error=True))
    if summary.bundle.manifest.standin:
        notice(STANDIN_NOTICE)
    if others := summary.names("passed over"):
        say(f"Passed over {len(others)} files that are not images, such as {', '.join(others[:NAMED_EXAMPLES])}.")
    if summary.unscored:
        say(f"{summary.unscored} reused results are from version 0.1 and have no score. Add --rescore to renew them.")
    counts = summary.counts
    say(f"{counts['done']} done, {counts['reused']} reused, {counts['failed']} failed. See {output / REPORT}")
    if counts["failed"]:
        raise Exit(1)
