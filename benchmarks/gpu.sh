#!/usr/bin/env bash
# The GPU tests and benchmarks, in pieces that each save their results as they go. Needs `pip install -e ".[dev]"`.
#   benchmarks/gpu.sh              every piece, the most telling first
#   benchmarks/gpu.sh kernel ours  only these
# Each piece is stopped after eight minutes. Bundles, engines and compiled kernels are kept, so running it again goes on
# from there. Logs, and copies of the results, go to $LOGS if that is set.
set -uo pipefail
cd "$(dirname "$0")/.."
logs="${LOGS:-engines/.benchmarks/logs}"
mkdir -p "$logs"

declare -A pieces=(
    [kernel]="pytest -v -m gpu tests/cuda tests/model/test_kernel.py"
    [staged]="pytest -v -m gpu tests/backends/test_gpu.py -k without_tensorrt"
    [ours]="benchmarks.peers --device cuda --only ours"
    [sdpa]="benchmarks.peers --device cuda --only SDPA"
    [plumbing]="pytest -v -m gpu tests/backends/test_gpu.py tests/test_docs.py --deselect tests/backends/test_gpu.py::test_the_staged_form_without_tensorrt"
    [full-size]="pytest -v -m gpu tests/test_full_size.py"
    [plain]="benchmarks.peers --device cuda --only plain"
    [guest]="benchmarks.embedding --device cuda"
    [ours-batch]="benchmarks.peers --device cuda --batch 8 --only ours"
    [sdpa-batch]="benchmarks.peers --device cuda --batch 8 --only SDPA"
)
order=(kernel staged ours sdpa plumbing full-size plain guest ours-batch sdpa-batch)
[ $# -gt 0 ] || set -- "${order[@]}"
for piece in "$@"; do
    [ -n "${pieces[$piece]:-}" ] || { echo "There is no piece '$piece'. The pieces are: ${order[*]}" >&2; exit 2; }
done

python -c "from imlvit_deploy.cuda.driver import Cuda; print(Cuda().name)" || exit 1
status=0
for piece in "$@"; do
    echo "== $piece"
    # shellcheck disable=SC2086
    timeout 470 python -u -m ${pieces[$piece]} 2>&1 | tee "$logs/$piece.log" || status=1
    find benchmarks/results docs -name '*-cuda*' -exec cp {} "$logs" \;
done
exit $status
