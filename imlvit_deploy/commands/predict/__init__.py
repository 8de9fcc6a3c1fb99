"""The `predict` job: files and folders in; masks, `results.jsonl` and `report.html` out."""

RESULTS = "results.jsonl"
REPORT = "report.html"
STATE = ".imlvit-deploy"
"""A folder inside the output, for the lock and the report's thumbnails. It marks the output as ours."""
