"""What `parallelize` promises that needs real processes. test_transformers.py starts this."""

import copy
import sys

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from transformers import AutoModelForCausalLM

import mstorch as ms
from pytorch.test_compiled import Backend
from pytorch.test_parallelize import PLAN, X, Y, blocks
from pytorch.tiny_models import IDS
from support import close, whole


def a_hugging_face_model(folder):
    """Its logits, greedy tokens and steps are one device's, and all ranks save it."""

    def program(model):
        optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
        for _ in range(3):
            optimizer.zero_grad()
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
        return whole([model(IDS).logits, model.generate(IDS, max_new_tokens=4, do_sample=False)])

    model = ms.hf.from_pretrained(AutoModelForCausalLM, folder)
    close(program(model), program(AutoModelForCausalLM.from_pretrained(folder)), atol=5e-4)
    model.save_pretrained(f"{folder}/tuned")
    print("The results are those of one device.")


def dtensors_in_and_out():
    plain = blocks()
    net = ms.parallelize(copy.deepcopy(plain), PLAN)
    state = net.state_dict()
    weight = state["0.down.weight"]
    assert isinstance(weight, DTensor) and weight.placements == (Shard(1),)
    assert weight.to_local().data_ptr() == net[0].down.weight.to_local().data_ptr()
    other = ms.parallelize(blocks(), {"*.down": "colwise", "*.up": "rowwise"})
    other.load_state_dict(state)
    want = plain(X)
    for placement in (Shard(0), Shard(2), Replicate()):
        out = other(distribute_tensor(X, weight.device_mesh, [placement]))
        close(out.to_dtensor().full_tensor(), want)


def compiled():
    """A block that was compiled beforehand, a loss on sharded results, and a whole step."""

    def loss_of(out):
        return (out.softmax(-1) * Y).sum() / out.shape[0] + out.numel() * out.mean()

    def program(net, compile, parallelize):
        net[0].forward = compile(net[0].forward, backend="aot_eager", fullgraph=True)
        optimizer = torch.optim.SGD(parallelize(net).parameters(), 0.1)
        loss = compile(loss_of, backend=backend, fullgraph=True)

        def step():
            optimizer.zero_grad()
            loss(net(X)).backward()
            optimizer.step()

        step()
        compile(step, backend=backend)()
        return whole(list(net.parameters()))

    plain, plan, backend = blocks(), {"*.up": "colwise", "*.down": "colwise"}, Backend()
    got = program(copy.deepcopy(plain), torch.compile, lambda net: ms.parallelize(net, plan))
    close(got, program(plain, lambda fn, **_: fn, lambda net: net), atol=1e-3)
    # The loss, and later blocks with and without their norm, which is eager on sharded features.
    assert [bool(graph["mstorch.redistribute"]) for graph in backend.graphs] == [True] * 3


torch.manual_seed(0)
a_hugging_face_model(sys.argv[1])
dtensors_in_and_out()
compiled()
