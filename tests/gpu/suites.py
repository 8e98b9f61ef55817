"""The ordinary tests that `--on-gpu` runs too. A new feature's module belongs here."""

import zlib

import pytest

MODULES = {
    "capture": "changes hugging_face training",
    "checkpoints": "checkpoint_sharing checkpoints resuming",
    "comm": "collectives comm_functions neighbors",
    "engine": "gradients optimizer_sharding other_threads random submeshes tables training",
    "pipelines": "cells known_values schedules",
    "planning": "timeline",
    "pytorch": """compiled custom_functions experts fully_sharded local_batches long_sequences
        mixtral model_changes parallelize state_that_leaves transformers""",
    "rules": "draws flash_attention special_values",
    "surface": "adasum amp callbacks cells dataset mint model numpy library_steps "
    "optimizer_subclasses optimizers workers wrappers",
}
_VERIFIES = "verify runs its simulated ranks on the CPU"
_HAS_HOST_TENSORS = "it gives plain torch a tensor on the host"
ONLY_ON_HOST = {
    "test_explain_and_verify_a_module_that_is_sharded": _VERIFIES,
    "test_explain_and_verify_need_no_ranks": _VERIFIES,
    "test_explain_a_meta_model_and_verify_a_real_one": _VERIFIES,
    "test_explain_and_verify_take_the_batches_together": _VERIFIES,
    "test_verify_spreads_the_experts": _VERIFIES,
    "test_compile_and_verify_for_a_cluster": _VERIFIES,
    "test_verify_covers_stages": _VERIFIES,
    "test_a_scaled_step_verifies": _VERIFIES,
    "test_a_plain_torch_module": _HAS_HOST_TENSORS,
    "test_autocast_and_grad_scaler": _HAS_HOST_TENSORS,
    "test_modes_copies_casts_and_hooks": _HAS_HOST_TENSORS,
    "test_writes_to_inputs_and_to_parts_of_weights": "an input on the host is copied",
    "test_reparametrized_weights": "a GPU draws other numbers",
    "test_a_searched_plan_of_adasum": "by a GPU's costs, its batch is too small to be sharded",
    "test_bprop_with_weights_and_numbers": "a user's bprop may open a group in backward",
    "test_a_compressed_sparse_matrix_is_an_input_like_any_other": "the emulator has no CSR",
    "test_a_rank_of_four_saves_at_most_a_third_of_the_activations": "it needs fused attention",
    "test_other_ways_to_generate": "torch.compile needs more than the emulator has",
}
DOCS = "test_the_docs_run_and_their_links_lead_somewhere"


def _is_listed(path):
    return path.stem[5:] in MODULES.get(path.parent.name, "").split()


def has_tests(path):
    """The other modules may need packages that a GPU's machine lacks."""
    is_for_gpus = path.parent.name == "gpu" or path.parts[-2:] == ("hf", "test_training.py")
    return _is_listed(path) or is_for_gpus or path.name == "test_examples.py"


def one_case_each(items):
    """The emulator is slow, and the cases of an ordinary test mostly differ in their layouts."""
    chosen = {}
    for item in sorted(items, key=lambda item: zlib.crc32(item.name.encode())):
        is_ordinary = _is_listed(item.path) and not item.get_closest_marker("slow")
        chosen.setdefault((item.path, item.originalname) if is_ordinary else item, item)
    kept = set(chosen.values())
    return [item for item in items if item in kept]


def select(item):
    """Whether to run it. One that knows nothing of GPUs gets its ranks on one."""
    if item.get_closest_marker("cuda") or item.get_closest_marker("emulated"):
        return True
    if item.originalname == DOCS:  # They need two GPUs, and more packages.
        item.add_marker(pytest.mark.emulated)
        return True
    if not _is_listed(item.path) or "processes" in item.name or item.originalname in ONLY_ON_HOST:
        return False
    item.add_marker(pytest.mark.cuda)
    item.fixturenames.insert(0, "gpu_ranks")
    return True
