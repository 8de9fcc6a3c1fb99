"""The `predict` command's options and printing."""

import re
from contextlib import ExitStack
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
    StandinOption,
    ThreadsOption,
)

RAY_ADDRESS = re.compile(r"auto|local|\w+://.+|[\w.\[\]:-]+:\d+")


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
    backend: BackendOption = "auto",
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    ray: Annotated[str | None, Option(metavar="[ADDRESS]", help="Run on Ray: a cluster's, or a local one.")] = None,
    allow_standin: StandinOption = False,
) -> None:
    """Write a mask for each image, and a report. Run it again to finish what is left."""
    from imlvit_deploy.bundle.folder import STANDIN_NOTICE, find_bundle
    from imlvit_deploy.commands.predict import REPORT
    from imlvit_deploy.commands.predict.job import Processor, find_inputs, run_job
    from imlvit_deploy.commands.predict.outputs import Record, process
    from imlvit_deploy.runtime.runtime import Runtime

    found = find_inputs(paths, output)
    kinds = ["mask", *["probability"] * probabilities, *["overlay"] * overlay]
    settings: dict[str, Any] = {"device": device, "threads": threads, "large": large, "allow_standin": allow_standin}
    with progress(len(found.images)) as advance, ExitStack() as stack:
        processor: Processor
        if ray:
            from imlvit_deploy.commands.predict.cluster import Cluster

            cluster = stack.enter_context(Cluster(ray, find_bundle(bundle), backend, settings))
            opened, processor = cluster.bundle, cluster.process
        else:
            runtime = stack.enter_context(Runtime(find_bundle(bundle), backend, **settings))
            opened, processor = runtime.bundle, partial(process, runtime)

        def on_record(record: Record) -> None:
            advance()
            if "error" in record:
                say(record["error"], error=True)

        summary = run_job(found, output, opened, processor, (large, backend, device), kinds, on_record)
    if opened.manifest.standin:
        notice(STANDIN_NOTICE)
    if found.others:
        say(f"Passed over {found.others} files that are not images, such as {', '.join(found.examples)}.")
    say(f"{summary.done} done, {summary.reused} reused, {summary.failed} failed. See {output / REPORT}")
    if summary.failed:
        raise Exit(1)
