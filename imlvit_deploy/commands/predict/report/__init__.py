"""`report.html`. `entries` says what it shows, and the three `page` files how."""

import base64
import hashlib
from datetime import datetime
from importlib import resources
from pathlib import Path

import jinja2

from imlvit_deploy.bundle.folder import STANDIN_NOTICE
from imlvit_deploy.commands.predict import REPORT
from imlvit_deploy.commands.predict.ledger import Ledger
from imlvit_deploy.commands.predict.report.entries import Entries
from imlvit_deploy.commands.predict.request import Summary
from imlvit_deploy.system.files import replacing

TITLE = "IML-ViT results"
CARDS_AT_ONCE = 120
"""The other cards wait in a <template>, where they cost a browser no layout and no decoding."""


def is_report(path: Path) -> bool:
    """Whether this version or an earlier one wrote the file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"<title>{TITLE}</title>".encode() in file.read(1024)


def write_report(output: Path, ledger: Ledger, summary: Summary) -> None:
    def source(name: str) -> str:
        return resources.files(__name__).joinpath(name).read_text("utf-8")

    script = source("page.js")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    parts = environment.from_string(source("page.html")).generate(
        title=TITLE,
        style=source("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        made=datetime.now().astimezone(),
        standin_notice=STANDIN_NOTICE,
        cards_at_once=CARDS_AT_ONCE,
        summary=summary,
        entries=Entries(output, ledger, summary),
    )
    with replacing(output / REPORT) as file:
        for part in parts:
            file.write(part.encode(errors="backslashreplace"))  # For a file name that is not UTF-8.
