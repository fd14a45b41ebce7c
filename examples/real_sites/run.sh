#!/usr/bin/env bash
# Four hospitals as four processes, each with its own file, from certificates to an exported model.
# Usage: run.sh FOLDER, where FOLDER has UCI's processed.cleveland.data and the three like it.
# The files are public, so each new trial starts new ledgers for them.
# It writes trial/, model/ and the store in the current folder, and goes on if it is run again.
set -euo pipefail
data=${1:?Give the folder of the heart-disease files.}
here=$(cd "$(dirname "$0")" && pwd)
python=$here/../../.venv/bin/python
[ -x "$python" ] || python=python
python=${PYTHON:-$python}

[ -d trial ] || "$python" -m fl_dp trial --out trial --epsilon 5 --secure-sum \
  --unit row --approve "$here/study.yaml" --new-ledgers \
  --address "127.0.0.1:${PORT:-9092}" \
  --columns age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,disease \
  Cleveland="$data/processed.cleveland.data" Hungary="$data/processed.hungarian.data" \
  Switzerland="$data/processed.switzerland.data" LongBeach="$data/processed.va.data"

sites=()
trap 'kill "${sites[@]}" 2>/dev/null || true' EXIT
for folder in trial/sites/*/; do
  "$python" -m fl_dp site "$folder/site.yaml" --once >"$folder/site.log" 2>&1 &
  sites+=($!)
done

"$python" -m fl_dp coordinate "$here/study.yaml" --network trial/coordinator/coordinator.yaml |
  tee trial/coordinator/coordinator.log
if grep -q "All sites accept" trial/coordinator/coordinator.log; then
  wait "${sites[@]}"
  tail -qn 2 trial/sites/*/site.log
fi
run=$(awk '/^The run/ {print $3}' trial/coordinator/coordinator.log)
[ -d model ] || "$python" -m fl_dp export "$run" --out model
