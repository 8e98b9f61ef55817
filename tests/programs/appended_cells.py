"""Writes the files in samples/7c3444a/appended_cells.zip, when it runs under that release."""

import sys
from pathlib import Path

import numpy as np
import torch

import mstorch as ms
import mstorch.dataset as ds
from mstorch import checkpoint, nn
from mstorch.communication import get_rank
from mstorch.train import CheckpointConfig, ModelCheckpoint

X, Y = np.random.default_rng(0).standard_normal((2, 16, 4), np.float32)


class Net(nn.Cell):
    """`stem.0.weight` ends as the name of the first layer's weight does, and has its shape."""

    def __init__(self, sharded=False):
        super().__init__()
        self.stem = nn.SequentialCell(nn.Dense(4, 4))
        self.layers = nn.CellList()
        for _ in range(2):
            self.layers.append(nn.Dense(4, 4, activation="tanh"))
        if sharded:
            self.layers[0].matmul.shard(((1, 1), (2, 1)))

    def construct(self, x):
        for layer in (self.stem, *self.layers):
            x = layer(x)
        return x


def training_step(seed, sharded=False):
    ms.set_seed(seed)
    net = Net(sharded)
    optimizer = nn.Adam(net.trainable_params(), 0.05)
    return nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)


def batches():
    return ds.NumpySlicesDataset((X, Y), shuffle=False).batch(8)


def write(folder):
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
    ms.set_auto_parallel_context(strategy_ckpt_config={"save_file": f"{folder}/strategies.json"})
    step = training_step(1, sharded=True)
    saver = ModelCheckpoint("run", f"{folder}/model", CheckpointConfig(2))
    ms.Model(step).train(1, batches(), saver)
    ms.save_checkpoint(step, f"{folder}/whole.ckpt")
    ms.save_checkpoint(step, f"{folder}/whole.safetensors", format="safetensors")
    ms.save_checkpoint(step, f"{folder}/slice_{get_rank()}.ckpt", integrated_save=False)
    checkpoint.save(f"{folder}/parts", step.network.backbone_network, step.optimizer)
    checkpoint.save(f"{folder}/step", step)
    torch.save(ms.full_state_dict(step), f"{folder}/state.pt")


if __name__ == "__main__":
    ms.simulate(lambda: write(Path(sys.argv[1])), 2)
