#!/usr/bin/env bash
# Install the built wheel as a user would, beside the newest torch or the given one ("torch==2.11.0"),
# and run the README's example and a wide slice of the tests on it.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH" OMP_NUM_THREADS=1
mkdir "$work/source"
cp -r "$root"/{mstorch,setup.py,pyproject.toml,README.md} "$work/source"
pip wheel --quiet --no-deps --wheel-dir "$work" "$work/source"
pip install --quiet "$work"/mstorch-*.whl "$@" pytest pytest-timeout pytest-xdist safetensors scipy

# With no package beside them, the tests import the installed one.
cp -r "$root"/{tests,docs,examples,benchmarks,scripts,pyproject.toml,README.md} "$work"
cd "$work"
export PYTHONPATH="$work/tests/startup"
python -c "import mstorch, torch; print(mstorch.__file__, 'on torch', torch.__version__)"
python -m pytest --quiet --numprocesses 2 \
  "tests/jobs/test_examples.py::test_the_docs_run_and_their_links_lead_somewhere[README.md]" \
  "tests/jobs/test_processes.py::test_features[4-strict]" \
  tests/engine/test_{backward,errors,escapes,gradients,one_executor,pending,placement}.py \
  tests/engine/test_{random,recomputation,submeshes,training}.py \
  tests/engine/test_optimizer_sharding.py::test_training_equals_one_device \
  tests/engine/test_tables.py::test_two_way_sharding_and_accumulation \
  tests/engine/test_views.py::test_snippets_leave_what_they_leave_on_one_device \
  tests/capture/test_{changes,refusals}.py \
  tests/checkpoints/test_{checkpoints,released_pickles}.py \
  tests/pipelines/test_known_values.py \
  tests/pipelines/test_schedules.py::test_each_action_comes_once_and_the_schedule_ends \
  tests/planning/test_plans.py tests/pytorch/test_{custom_functions,parallelize,torch_optimizers}.py \
  tests/pytorch/test_fully_sharded.py::test_frozen_weights_checkpoints_and_short_batches \
  tests/pytorch/test_local_batches.py::test_frozen_weights_checkpoints_and_two_calls \
  tests/rules/test_rules.py::test_rule_runs_on_meta_and_predicts_its_bytes \
  tests/surface/test_{cells,optimizers,tensor_methods}.py
