#!/usr/bin/env bash
# Run the tests and the GPU benchmarks in under ten minutes: tools/check_accelerator.sh OUTPUT_DIRECTORY [PYTEST_OPTION...]
# Each failure is appended to failures.log as it happens.
set -uo pipefail
output_directory=$(realpath "${1:?Name a directory for the logs.}")
shift
mkdir -p "$output_directory"
cd "$(dirname "$0")/.."
export MOEJAX_FAILURE_LOG="$output_directory/failures.log"
: > "$MOEJAX_FAILURE_LOG"
status=0
timeout -k 5 330 python3 -m pytest --verbose --tb=short "$@" > "$output_directory/tests.log" 2>&1 || status=1
timeout -k 5 150 python3 -u benchmarks/gpu.py em > "$output_directory/em.log" 2>&1 || status=1
timeout -k 5 90 python3 -u benchmarks/gpu.py table_2 > "$output_directory/table_2.log" 2>&1 || status=1
grep '^FAILED' "$MOEJAX_FAILURE_LOG"
tail -n 20 "$output_directory"/{tests,em,table_2}.log
exit $status
