#!/usr/bin/env bash
# Proves and times the kernels on a GPU, from a bare source tree with no network. An H100 also runs older cards'.
#
#   .ci/gpu.sh [--rehearse] FOLDER            the tests, the engine, and one timing of each kernel: 9 minutes in all
#   .ci/gpu.sh [--rehearse] FOLDER PART ...   these parts, of 9 minutes each. Either way it writes FOLDER/PART.json
#   .ci/gpu.sh --gather PACKAGE ...           beforehand, with a network: fetch wheels that the runner lacks
#
# The parts are tests, older-tests, overview, decode-attention, decode-matmul, decode-fused, prefill, recurrent, steps,
# large-steps, or a case. --rehearse runs tiny cases in the interpreter instead. PYTHON names the Python to use, and
# PART_SECONDS another limit for each part.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
part_seconds=${PART_SECONDS:-520} first_tests_seconds=210 first_older_tests_seconds=80 one_test_seconds=120 seconds_to_stop=10

if [[ ${1:-} == --gather ]]; then
    exec "$python" -m pip download --no-deps --only-binary=:all: --python-version 3.12 --dest "$root/.wheels" \
        --platform=manylinux{2014,_2_{17..39}}_x86_64 "${@:2}"
fi
rehearse=
if [[ ${1:-} == --rehearse ]]; then rehearse=$1; shift; fi
if [[ $# == 0 || $1 == -* ]]; then sed -n '2,10s/^# \?//p' "$0" >&2; exit 2; fi
mkdir -p "$1" && out=$(cd "$1" && pwd) && scratch=$(mktemp -d) && cd "$root" || exit 2
trap 'rm -rf "$scratch"' EXIT
shift

for wheel in .wheels/*.whl; do
    if [[ -f $wheel ]]; then "$python" -m zipfile -e "$wheel" "$scratch/site" || exit 2; fi
done
export PYTHONPATH=$root:$scratch/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false
# Kept for the next run. JAX's own variables cover what the tests compile outside mkd.
export MKD_CACHE_DIR=${MKD_CACHE_DIR:-$root/build/gpu-cache}
export JAX_COMPILATION_CACHE_DIR=$MKD_CACHE_DIR/xla JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
export JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES=none
"$python" -c 'import mkd.cli, pallas_kernels, pytest_timeout, xdist' ||
    { echo "bring what is missing with --gather" >&2; exit 2; }

within() { timeout --signal INT --kill-after $seconds_to_stop "$@"; }

run_tests() {
    local tests=(tests/kernels -m gpu -k "not gpu-as")
    if [[ $1 == older-tests ]]; then tests=(tests/kernels -m gpu -k gpu-as "${@:3}"); fi
    if [[ $rehearse ]]; then tests=(tests/kernels/test_norm.py); fi
    # A test that hangs or ruins the device ends its worker, and another takes its place. A signal could not
    # interrupt a kernel. This allocator gives memory back, so that all the workers fit on one card.
    XLA_PYTHON_CLIENT_ALLOCATOR=platform within "$2" "$python" -m pytest "${tests[@]}" \
        -n logical --dist load --maxschedchunk 1 --max-worker-restart 1000 --timeout $one_test_seconds --timeout-method thread \
        -q --tb short -p no:cacheprovider --junitxml "$scratch/$1.xml"
    "$python" - "$scratch/$1.xml" $? "$rehearse" "$1" >"$out/$1.json" <<'PYTHON'
import json, os, sys
from xml.etree import ElementTree

path, status, rehearse, part = sys.argv[1:]
outcomes = {"passed": {}, "skipped": {}, "failure": {}, "error": {}}
for test in ElementTree.parse(path).iter("testcase") if os.path.exists(path) else ():
    outcome = next((child for child in test if child.tag in outcomes), ElementTree.Element("passed"))
    if test.get("name"):  # one that was interrupted has none
        outcomes[outcome.tag][f"{test.get('classname')}::{test.get('name')}"] = (outcome.text or "")[-2000:]
print(json.dumps({"rehearsal": bool(rehearse), "exit_status": int(status), **outcomes}, indent=2))
# Without a GPU every test is skipped. So are those of older cards, on a card that cannot stand in for them.
sys.exit(int(status) or (part == "tests" and not outcomes["passed"]))
PYTHON
}

run_part() {
    echo "== $1, for at most $2 s"
    if [[ $1 == tests || $1 == older-tests ]]; then
        run_tests "$@"
    else
        within $(($2 + seconds_to_stop)) "$python" -m mkd.cli.bench_kernels "$1" $rehearse \
            --time-limit "$2" --output "$out/$1.json"
    fi || status=1
}

status=0
if [[ $# == 0 ]]; then
    run_part tests $first_tests_seconds
    run_part older-tests $first_older_tests_seconds --first-cases
    run_part overview $((part_seconds - SECONDS))
fi
for part in "$@"; do run_part "$part" $part_seconds; done
exit $status
