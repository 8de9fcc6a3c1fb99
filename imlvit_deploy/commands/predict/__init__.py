"""The `predict` job: files and folders in; masks, `results.jsonl` and `report.html` out.

`job` runs it. `discover` finds the inputs. `analysis` turns each into files in a staging folder, in this process or on
a `cluster`. `folder` moves those into place and adds their `lines` to the `ledger`. `report` then writes the page.
"""

RESULTS = "results.jsonl"
REPORT = "report.html"
STATE = ".imlvit-deploy"
"""A folder inside the output, for the lock and the report's pictures. It marks the output as ours."""
STAGING = f"{STATE}/staging"
"""Where files wait until it is known what they may replace."""
