"""Checking a back end against the reference again, on the probes and on the user's own images."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from imlvit_deploy.backends.base import as_backend_error
from imlvit_deploy.bundle.parity import Parity
from imlvit_deploy.runtime.graphs import probe
from imlvit_deploy.runtime.runtime import Runtime

log = logging.getLogger(__name__)


def verify_probes(runtime: Runtime) -> Iterator[tuple[str, Parity]]:
    gate, bundle = runtime.graphs, runtime.bundle
    for size, batch in gate.shapes():
        log.info("Running the probes through the %s graph", size, extra={"transient": True})
        with as_backend_error(runtime.backend):
            parity = probe(gate.session(size, batch), bundle, size, batch, every=True)
        if not parity.passes(bundle.manifest.precision):
            gate.revoke(size, batch)
        yield f"probes, {size} graph, batch {batch}", parity


def verify_images(runtime: Runtime, images: Sequence[Path]) -> Iterator[tuple[str, Parity]]:
    from imlvit_deploy.runtime.reference import Reference

    reference = Reference(runtime.bundle, runtime.device, runtime.large)
    for index, path in enumerate(images, 1):
        log.info("Comparing image %d of %d with the reference", index, len(images), extra={"transient": True})
        yield str(path), Parity.between(runtime.predict(path).probability, reference.predict(path).probability)
