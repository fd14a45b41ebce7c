#!/usr/bin/env bash
# Everything that needs a GPU, in ten minutes: scripts/gpu.sh [tests] [check] [sweep] [bench]
# PYTHON names the interpreter. It goes on after a part that fails, and then exits with 1.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 FL_DP_CACHE="$work/cache"

tests() {
  local workers=()
  "$python" -c 'import xdist' 2>/dev/null && workers=(-n 12)
  (cd "$root" && timeout 200 "$python" -m pytest -q -m cuda --tb=short "${workers[@]}" tests/{engines,runner})
}
check() { timeout 150 "$python" -m fl_dp check; }
sweep() { (cd "$work" && time timeout 90 "$python" -m fl_dp -m epsilon=1,10,100 device=cuda); }
bench() { timeout 160 "$python" -m benchmarks.engine cuda; }

"$python" -c 'import torch; print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)' || exit 1
status=0
for part in ${*:-tests check sweep bench}; do
  printf '\n== %s, at %d s\n' "$part" "$SECONDS"
  "$part" || status=1
done
exit "$status"
