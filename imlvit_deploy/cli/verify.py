"""The `verify` command's options and printing."""

from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Option

from imlvit_deploy.cli.console import notice, progress, say
from imlvit_deploy.cli.options import (
    BackendOption,
    BundleOption,
    DeviceOption,
)
from imlvit_deploy.errors import InputError, ParityError


def verify(
    bundle: BundleOption = None,
    images: Annotated[
        Path | None, Option(metavar="PATH", exists=True, help="Your own images too. Needs torch.")
    ] = None,
    backend: BackendOption = "auto",
    device: DeviceOption = "auto",
) -> None:
    """Check parity with the reference on this machine."""
    from imlvit_deploy.bundle.folder import STANDIN_NOTICE, find_bundle
    from imlvit_deploy.bundle.parity import LIMITS
    from imlvit_deploy.commands.predict.discover import discover
    from imlvit_deploy.commands.verify import verify_images, verify_probes
    from imlvit_deploy.runtime.runtime import Runtime
    from imlvit_deploy.system.environment import require_reference

    files = []
    if images:
        require_reference("--images")
        if not (files := list(map(Path, discover([images]).images))):
            raise InputError(f"There are no images in {images}.")
    with progress(), Runtime(find_bundle(bundle), backend, device=device, allow_standin=True) as runtime:
        manifest = runtime.bundle.manifest
        if manifest.standin:
            notice(STANDIN_NOTICE)
        say(f"{manifest.name} in {runtime.backend}, which computes in {runtime.precision}.")
        misses = 0
        for name, parity in chain(verify_probes(runtime), verify_images(runtime, files) if files else ()):
            misses += not parity.passes(manifest.precision)
            say(f"{'pass' if parity.passes(manifest.precision) else 'FAIL'}  {name}: {parity}")
    if misses:
        raise ParityError(
            f"{misses} checks miss {manifest.precision} parity. The limits are {LIMITS[manifest.precision]}."
        )
    say(f"Within the {manifest.precision} limits.")
