#!/usr/bin/env bash
# Runs the core tests with no features and with everything specific to x86 or Linux turned off.
set -euo pipefail

# Cargo calls this script again as a wrapper around rustc. Unlike RUSTFLAGS, a workspace wrapper
# leaves the dependencies as they are already built.
if [[ -n ${DRIPGATE_WRAPPING:-} ]]; then
    exec "$@" --cfg dripgate_portable
fi
declare -r script=$(realpath "$0")
cd "$(dirname "$script")/.."
DRIPGATE_WRAPPING=1 RUSTC_WORKSPACE_WRAPPER=$script cargo test --lib --test core --test memory
