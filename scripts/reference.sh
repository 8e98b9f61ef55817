#!/usr/bin/env bash
# Write the API reference from the docstrings, into build/reference or the folder that is given.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
use_venv docs
out=${1:-$root/build/reference}
# pdoc follows each `__all__`. These modules are in none; those with `!` only repeat older names.
python -m pdoc --docformat google --no-show-source --template-directory "$root/scripts/reference" \
  --output-directory "$out" \
  mstorch mstorch.{hf,log,numpy,profiler,communication.comm_func,ops.auto_generate} \
  mstorch.mint.{distributed,optim} '!mstorch.dataset.*_transforms'
echo "Open $out/index.html"
