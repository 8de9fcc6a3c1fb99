"""`report.html`: one file with no scripts and no requests. Closed sections cost a browser almost nothing."""

import base64
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from html import escape
from pathlib import Path
from urllib.parse import quote

from imlvit_deploy.bundle.folder import STANDIN_NOTICE, Bundle
from imlvit_deploy.commands.predict import REPORT
from imlvit_deploy.commands.predict.ledger import Ledger
from imlvit_deploy.commands.predict.outputs import SUFFIXES, Record, output_file
from imlvit_deploy.system.files import replacing

SECTION = 200
FITS = {"pad": "", "shrink": ", shrunk", "tile": ", tiled", "stretch": ", stretched"}
HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>IML-ViT results</title>
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { margin: 1.5rem auto; padding: 0 1rem; max-width: 90rem }
p { max-width: 52rem }
summary { cursor: pointer; font-weight: 600; padding: .5rem 0; border-top: 1px solid #8885 }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)); gap: 1rem; margin-bottom: 1rem }
figure { margin: 0; content-visibility: auto; contain-intrinsic-size: auto 290px }
img { width: 100%; height: 192px; object-fit: contain; background: #8882; border-radius: 4px }
bdi { font-weight: 600; overflow-wrap: anywhere; white-space: pre-wrap }
small { display: block; opacity: .75 }
.notice { padding: .6rem 1rem; border-left: 4px solid #d33; background: #d332 }
.scale { padding: 0 .6rem; color: #000; background: linear-gradient(90deg, #eee, #ff0, #f44) }
</style>
<h1>IML-ViT results</h1>
"""


def write_report(output: Path, ledger: Ledger, bundle: Bundle, settings: str) -> None:
    with replacing(output / REPORT) as file:
        for part in _page(output, ledger, bundle, settings):
            file.write(part.encode(errors="backslashreplace"))


def _page(output: Path, ledger: Ledger, bundle: Bundle, settings: str) -> Iterator[str]:
    names = sorted(ledger.entries)
    scores = {name: score for name in names if (score := ledger.entries[name].suspicion)}
    failed = [name for name in names if name not in scores]
    yield HEAD
    if bundle.manifest.standin:
        yield f'<p class="notice">{STANDIN_NOTICE}</p>'
    yield (
        f"<p>{len(scores):,} analysed with <bdi>{escape(bundle.manifest.name)}</bdi>, {len(failed):,} failed. "
        'The largest flagged share comes first. Probability: <span class="scale">0 &ndash; 0.5 &ndash; 1</span></p>'
        "<p>This is an order in which to look, not a verdict. The model flags some pixels in nearly every photo, "
        "authentic ones included, and can miss an edit.</p>"
    )

    def sections(
        title: str, listed: list[str], kind: str, item: Callable[[Record], str], unfold: bool
    ) -> Iterator[str]:
        for start in range(0, len(listed), SECTION):
            part = listed[start : start + SECTION]
            yield "<details open>" if unfold and not start else "<details>"
            yield f"<summary>{title} {start + 1:,} to {start + len(part):,}</summary>"
            yield f'<div class="{kind}">{"".join(map(item, ledger.records(part)))}</div></details>\n'

    yield from sections("Failed:", failed, "failures", _failure, unfold=len(failed) <= 10)
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    yield from sections("Images", ranked, "grid", lambda record: _card(output, record, settings), unfold=True)


def _failure(record: Record) -> str:
    # A report gets passed around, so it names files from the input folder down.
    cause = record["error"].rpartition(f"{record['path']}: ")[2]
    return f"<p><bdi>{escape(record['name'])}</bdi>: {escape(cause)}</p>"


def _card(output: Path, record: Record, settings: str) -> str:
    name, thumbnail = record["name"], b""
    with suppress(OSError):
        thumbnail = base64.b64encode((output / output_file(name, "thumbnail")).read_bytes())
    links = " ".join(
        f'<a href="./{quote(os.fsencode(output_file(name, kind)))}">{kind}</a>'
        for kind in SUFFIXES
        if kind in record["outputs"]
    )
    earlier = "" if record["settings"] == settings else "<small>From a run with another bundle or other options</small>"
    return (
        f'<figure><img loading="lazy" alt="Heat map" src="data:image/jpeg;base64,{thumbnail.decode()}">'
        f"<figcaption><bdi>{escape(name)}</bdi><br>{record['tampered_fraction']:.2%} flagged, "
        f"peak {record['max_probability']:.2f}<small>{record['width']:d}&times;{record['height']:d}"
        f"{FITS[record['fit']]} &middot; {links}</small>{earlier}</figcaption></figure>\n"
    )
