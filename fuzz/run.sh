#!/usr/bin/env bash
# Runs each fuzz target, or the named ones, for SECONDS each, and fails at the first finding.
#
#   fuzz/run.sh SECONDS [TARGET...]
#
# It needs cargo-fuzz (`cargo install cargo-fuzz --locked`) and a C++ compiler. Stable Rust will do.
# SEED=1 makes the inputs the same each time.
# With AddressSanitizer: RUSTUP_TOOLCHAIN=nightly SANITIZER=address fuzz/run.sh 600
set -euo pipefail

if [[ ! ${1:-} =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 SECONDS [TARGET...], with SECONDS above 0, as in: $0 10" >&2
    exit 2
fi
declare -ri seconds=$1
shift
cd "$(dirname "$0")/.."

declare -a targets=("$@")
(($#)) || mapfile -t targets < <(basename -s .rs fuzz/targets/*.rs)
declare -ra build=(--sanitizer "${SANITIZER:-none}" --codegen-units 16)

for target in "${targets[@]}"; do
    echo "== $target, $seconds s"
    declare -a options=(-max_total_time="$seconds" -max_len=1024 -len_control=20 -timeout=60)
    options+=(-seed="${SEED:-0}")
    if [[ -f fuzz/dictionaries/$target.dict ]]; then
        options+=(-dict="fuzz/dictionaries/$target.dict")
    fi
    cargo fuzz run "${build[@]}" "$target" -- "${options[@]}" -verbosity=0 -print_final_stats=1
done
