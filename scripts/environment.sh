# Sourced by the other scripts: `use_venv [extras]` makes .venv, installs mstorch and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_venv() {
  local venv="$root/.venv" wanted="$root${1:+[$1]}"
  local stamp="$venv/.installed${1:+-$1}"
  if [[ ! $stamp -nt $root/setup.py ]]; then
    echo "Installing mstorch into $venv" >&2
    [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
    # setup.py admits a range of torch releases; this is the one that the project is tested with.
    "$venv/bin/pip" install --quiet "torch==2.13.0" --editable "$wanted" >&2
    touch "$stamp"
  fi
  # Every rank would compile the package anew where PYTHONDONTWRITEBYTECODE is set.
  "$venv/bin/python" -m compileall -q "$root/mstorch" >&2
  export VIRTUAL_ENV=$venv PATH="$venv/bin:$PATH"
}
