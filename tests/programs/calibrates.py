"""A short calibration, for the programs that have real ranks."""

import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

import mstorch as ms
from mstorch import calibrate
from mstorch._runtime.state import current


def calibration():
    ms.reset_auto_parallel_context()
    quick = patch.multiple(calibrate, _ROUNDS=1, _ROUND_SECONDS=1e-9, _CHAIN=1, _SCALES=(32, 32))
    with tempfile.TemporaryDirectory() as folder, quick:
        calibrate._main([str(path := Path(folder, "machine.json"))])
        if ms.communication.get_rank():
            assert not path.exists()
            return
        record = json.loads(path.read_text())
        ms.parallel.set_cost_model_context(machine=path)
        assert ms.parallel.get_cost_model_context("flops") == record["measured"]["flops"]
        ms.parallel.reset_cost_model_context()
    assert record["device"] == ("cpu" if current().device == torch.device("cpu") else "gpu")
    between = {"bandwidth", "latency", "overlap"} if ms.communication.get_group_size() > 1 else ()
    assert {*record["measured"]} == {
        "flops",
        "half_flops",
        "memory_bandwidth",
        "overhead",
        *between,
    }
