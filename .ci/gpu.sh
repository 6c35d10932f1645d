#!/usr/bin/env bash
# Proves and times the kernels on a Hopper GPU, from a bare source tree with no network.
#
#   .ci/gpu.sh [--rehearse] FOLDER [PART ...]   writes FOLDER/PART.json; each part ends within 8 minutes
#   .ci/gpu.sh --gather PACKAGE ...             beforehand, with a network: fetch wheels that the runner lacks
#
# The parts are tests, decode-attention, decode-matmul, decode-fused, prefill, steps, large-steps, or one case.
# --rehearse runs tiny cases in the interpreter instead. PYTHON names the Python to use.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
seconds=440

if [[ ${1:-} == --gather ]]; then
    exec "$python" -m pip download --no-deps --only-binary=:all: --python-version 3.12 --dest "$root/.wheels" \
        --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 "${@:2}"
fi
rehearse=
if [[ ${1:-} == --rehearse ]]; then rehearse=$1; shift; fi
if [[ $# == 0 || $1 == -* ]]; then sed -n '2,8s/^# \?//p' "$0" >&2; exit 2; fi
mkdir -p "$1" && out=$(cd "$1" && pwd) && scratch=$(mktemp -d) && cd "$root" || exit 2
trap 'rm -rf "$scratch"' EXIT
shift
[[ $# -gt 0 ]] || set -- tests decode-attention decode-matmul decode-fused prefill steps large-steps

for wheel in .wheels/*.whl; do
    if [[ -f $wheel ]]; then "$python" -m zipfile -e "$wheel" "$scratch/site" || exit 2; fi
done
export PYTHONPATH=$root:$scratch/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export MKD_CACHE_DIR=$scratch/cache XLA_PYTHON_CLIENT_PREALLOCATE=false
"$python" -c 'import mkd.cli, pallas_kernels' || { echo "bring what is missing with --gather" >&2; exit 2; }

run_tests() {
    local options=(-m gpu)
    if [[ $rehearse ]]; then
        options=(-k test_passes_and_mismatches_are_remembered)
    elif "$python" -c 'import xdist' 2>/dev/null; then
        options+=(-n 4)  # compiling is most of the time, and a worker that crashes is replaced
    fi
    timeout --signal INT --kill-after 20 $seconds "$python" -m pytest tests/kernels "${options[@]}" \
        -q --tb short -p no:cacheprovider --junitxml "$scratch/tests.xml"
    "$python" - "$scratch/tests.xml" $? "$rehearse" >"$out/tests.json" <<'PYTHON'
import json, os, sys
from xml.etree import ElementTree

path, status, rehearse = sys.argv[1:]
outcomes = {"passed": {}, "skipped": {}, "failure": {}, "error": {}}
for test in ElementTree.parse(path).iter("testcase") if os.path.exists(path) else ():
    outcome = next((child for child in test if child.tag in outcomes), ElementTree.Element("passed"))
    outcomes[outcome.tag][f"{test.get('classname')}::{test.get('name')}"] = (outcome.text or "")[-2000:]
print(json.dumps({"rehearsal": bool(rehearse), "exit_status": int(status), **outcomes}, indent=2))
sys.exit(int(status) or not outcomes["passed"])  # without a Hopper GPU, every test is skipped
PYTHON
}

status=0
for part in "$@"; do
    echo "== $part"
    if [[ $part == tests ]]; then
        run_tests
    else
        "$python" -m mkd.cli.bench_kernels "$part" $rehearse --time-limit $seconds --output "$out/$part.json"
    fi || status=1
done
exit $status
