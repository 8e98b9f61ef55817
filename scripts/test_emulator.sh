#!/usr/bin/env bash
# Run the GPU's tests on the CUDA emulator, which needs g++. Arguments go to pytest.
set -euo pipefail
exec "$(dirname "${BASH_SOURCE[0]}")/test.sh" --on-gpu --emulate-cuda "$@"
