#!/usr/bin/env bash
# scripts/launch.sh                              train examples/language_model.py on 2 ranks
# scripts/launch.sh [-n N] --text FILE           the same on your own text
# scripts/launch.sh -n 4 my_script.py args       run any script; torchrun's options go before it
#
# It uses the active environment if that has mstorch, and otherwise installs into .venv.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  sed -n '2,6s/^# \?//p' "${BASH_SOURCE[0]}"
  exit
fi

# Asked from /, so that a checkout in the current folder does not pass for an installation.
has_mstorch() {
  (cd / && "$1" -c 'from importlib.util import find_spec as f; assert f("mstorch") and f("torch")')
} 2>/dev/null

python=${PYTHON:-python3}
has_mstorch "$python" || { use_venv; python=python; }

ranks=(-n 2)
if [[ ${1:-} == -n && $# -ge 2 ]]; then
  ranks=(-n "$2")
  shift 2
fi
case ${1:-} in
  "" | --text* | --steps*) set -- "$root/examples/language_model.py" "$@" ;;
esac
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec "$python" -m mstorch run "${ranks[@]}" "$@"
