#!/usr/bin/env bash
# Install into .venv and run the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
use_venv dev
cd "$root"
export PYTHONPATH="$root/tests/startup${PYTHONPATH:+:$PYTHONPATH}"
exec python -m pytest --quiet --numprocesses 2 --dist loadgroup "$@"
