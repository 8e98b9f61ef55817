#!/usr/bin/env bash
# Check mstorch on this machine's GPUs, within 8 minutes, and write one report.
#
#   scripts/gpu_check.sh [--emulate] [REPORT]
#
# It installs nothing, and needs only torch, NumPy and pytest. PYTHON names the interpreter.
# The report is gpu_report.txt by default, in $OUT if that is set.
set -uo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
emulator=() on_emulator=() sizes=()
if [[ ${1:-} == --emulate ]]; then
  shift
  emulator=(-m emulator) on_emulator=(--emulate-cuda)
  sizes=(--width 128 --layers 1 --tokens 2 8 --rounds 1 --steps 1)
fi
report=$(realpath -m "${1:-${OUT:-.}/gpu_report.txt}")
: >"$report" || exit 2
cd "$root"
export PYTHONPATH=$root:$root/tests OMP_NUM_THREADS=1 MSTORCH_TIMEOUT=60
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cat >"$work/machine.py" <<'END'
import platform, sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no GPU.")
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, Python {platform.python_version()}")
END
"$python" "${emulator[@]}" "$work/machine.py" 2>&1 | tee -a "$report" || exit 2
gpus=$(grep -m1 -o '^[0-9]* x ' "$report" | cut -d' ' -f1)
ranks=$((gpus >= 4 ? 4 : gpus >= 2 ? 2 : 1))

# part NAME SECONDS COMMAND...: its output and its verdict go into files that are named after it.
part() {
  local name=$1 limit=$2 began=$SECONDS verdict=passed
  shift 2
  timeout --kill-after 5 "$limit" "$@" >"$work/$name.log" 2>&1
  case $? in
    0) ;;
    124 | 137) verdict="FAILED: out of time" ;;
    *) verdict=FAILED ;;
  esac
  echo "$name: $verdict ($((SECONDS - began)) s)" | tee "$work/$name.verdict"
}
pytest=("$python" -m pytest --quiet --tb=short -rfEs -p no:cacheprovider -W ignore --on-gpu)
pytest+=("${on_emulator[@]}" -m "not emulated")
timed() {
  part "step times on $1 GPU(s)" 55 \
    "$python" -m mstorch run -n "$1" "${emulator[@]}" benchmarks/gpu_step.py "${sizes[@]}"
}

# The tests run side by side, and the timing runs alone.
part "rules" 330 "${pytest[@]}" tests/gpu/test_rules.py &
part "devices" 330 "${pytest[@]}" tests/gpu --ignore=tests/gpu/test_{rules,jobs}.py &
part "engine" 330 "${pytest[@]}" tests/{engine,comm,rules} &
part "surface" 330 "${pytest[@]}" tests/{surface,pytorch,checkpoints} &
MSTORCH_CUDA_GRAPHS=1 part "capture with CUDA graphs" 330 "${pytest[@]}" tests/capture &
part "jobs on NCCL and gloo" 330 "${pytest[@]}" tests/gpu/test_jobs.py &
wait
timed 1
if ((ranks > 1)); then timed "$ranks"; fi

{
  echo && cat "$work"/*.verdict
  for log in "$work"/*.log; do
    printf '\n== %s\n' "$(basename "$log" .log)" && tail -n 400 "$log"
  done
} >>"$report"
echo "The report is $report"
! grep -q FAILED "$work"/*.verdict
