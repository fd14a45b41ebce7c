#!/usr/bin/env bash
# Everything that needs a GPU: scripts/gpu.sh [tests] [check] [sweep] [grid] [bench]
# `grid` is the benchmark's row for a paper's grid, and `bench` is every row.
# It goes on after a part that fails, and then exits with 1. These variables change it:
#   PYTHON         the interpreter
#   DEVICE=cpu     a rehearsal without a GPU, in which the tests are skipped
#   TESTS_SECONDS, CHECK_SECONDS, SWEEP_SECONDS, GRID_SECONDS, BENCH_SECONDS
#                  each part's time limit; 0 for none
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
# The parts run in other folders, so they need the interpreter's whole path.
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)') || exit 1
device=${DEVICE:-cuda}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 FL_DP_CACHE="$work/cache"

limited() {
  local variable="${part^^}_SECONDS"
  local seconds=${!variable:-300}
  timeout "$seconds" "$python" "$@"
  local status=$?
  ((status != 124)) || echo "$part was stopped after $seconds s; set $variable to allow more." >&2
  return "$status"
}

tests() {
  local workers=()
  [[ $device == cuda ]] && "$python" -c 'import xdist' 2>/dev/null && workers=(-n 12)
  (cd "$root" && limited -m pytest -q -m cuda --tb=short "${workers[@]}" \
    tests/engines tests/runner/test_on_a_gpu.py)
}
check() { limited -m fl_dp check; }
sweep() { (cd "$work" && time limited -m fl_dp -m epsilon=1,10,100 "device=$device"); }
grid() { limited -m benchmarks.engine "$device" lanes '5 seeds'; }
bench() { limited -m benchmarks.engine "$device"; }

parts=${*:-tests check sweep grid bench}
for part in $parts; do
  [[ $part =~ ^(tests|check|sweep|grid|bench)$ ]] && continue
  echo "There is no part '$part'; give tests, check, sweep, grid or bench." >&2
  exit 2
done
if [[ $device == cuda ]]; then
  "$python" -c 'import torch; print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)' || exit 1
fi
status=0
for part in $parts; do
  printf '\n== %s, at %d s\n' "$part" "$SECONDS"
  "$part" || status=1
done
exit "$status"
