#!/usr/bin/env bash
# Every GPU test and benchmark. Needs `pip install -e ".[dev]"`; back ends that are not installed are skipped.
set -uo pipefail
cd "$(dirname "$0")/.."
python -c "from imlvit_deploy.cuda.driver import Cuda; print(Cuda().name)" || exit 1
status=0
python -m pytest -m gpu || status=1
python -m benchmarks.peers --device cuda || status=1
python -m benchmarks.embedding --device cuda || status=1
exit $status
