"""`torch.compile` on a parallelized model and its blocks, against one device."""

import copy
import subprocess
import sys
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mstorch as ms
from mstorch._runtime.compiling import segment
from mstorch._runtime.dispatch import RULES, Rule, dispatch
from pytorch.test_parallelize import PLAN, Block, X, blocks, gradients
from pytorch.tiny_models import GPT2_PLAN, fine_tuned, gpt2, llama
from support import close, is_emulated, whole

pytestmark = pytest.mark.filterwarnings("error:Under torch.compile")

needs_dynamo = pytest.mark.skipif(is_emulated(), reason="dynamo needs more than the emulator has")


class Backend:
    """It keeps the operators of each graph, and runs the graph as it is."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        calls = (node for node in graph.graph.nodes if node.op == "call_function")
        self.graphs.append(Counter(str(node.target).removesuffix(".default") for node in calls))
        return graph.forward


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that would go to the backend. They run as they are, which saves dynamo's time."""
    seen = set()

    def compiled(memory, program):
        seen.add(program)
        return program.function

    monkeypatch.setattr(segment.CompileCache, "compiled", compiled)
    yield seen
    assert seen


def compile_each(layers, backend="eager", fullgraph=True, **options):
    for layer in layers:
        layer.compile(backend=backend, fullgraph=fullgraph, **options)


def compare(program, net, build, world=2, want=None, **tolerance):
    """`program` gives the same with `net` as with what `build` makes of a copy on each rank."""
    want = want or whole(program(copy.deepcopy(net)))
    for got in ms.simulate(lambda: whole(program(build(copy.deepcopy(net)))), world):
        close(got, want, **tolerance)


def compiled(plan=PLAN, backend="eager", fullgraph=True, **options):
    def build(net):
        compile_each(ms.parallelize(net, plan, **options), backend, fullgraph)
        return net

    return build


def trained(net):
    optimizer, results = torch.optim.AdamW(net.parameters(), 0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        net(X).sin().mean().backward()
        results += whole([weight.grad for weight in net.parameters()])
        optimizer.step()
    return [net(X), *results, *net.parameters()]


@needs_dynamo
def test_a_compiled_optimizer_step_on_shards_says_that_it_is_eager():
    def program(net, wrap=lambda step: torch.compile(step, backend="eager")):
        step = wrap(torch.optim.SGD(net.parameters(), 0.1).step)
        for _ in range(2):
            net(X).sin().mean().backward()
            step()
        return list(net.parameters())

    want = whole(program(copy.deepcopy(net := blocks()), lambda step: step))
    with pytest.warns(UserWarning, match=r"step at test_compiled.py:\d+ updates sharded") as said:
        compare(program, net, lambda net: ms.parallelize(net, PLAN), want=want)
    assert sum("updates sharded" in str(each.message) for each in said) == 2  # once on each rank
    compare(program, net, lambda net: ms.parallelize(net, {}), want=want)


def _wrapped(net, parallelize, **options):
    parallelize(net)
    for i, layer in enumerate(net):
        net[i] = torch.compile(layer, **options)
    return net


def _wrapped_first(net, parallelize, **options):
    return parallelize(nn.Sequential(*(torch.compile(layer, **options) for layer in net)))


def _in_place_first(net, parallelize, **options):
    compile_each(net, **options)
    return parallelize(net)


def _forwards(net, parallelize, **options):
    for layer in parallelize(net):
        layer.forward = torch.compile(layer.forward, **options)
    return net


def _model(net, parallelize, **options):
    return torch.compile(parallelize(net), **options)


@needs_dynamo
@pytest.mark.parametrize("spell", [_wrapped, _wrapped_first, _in_place_first, _forwards, _model])
def test_equal_blocks_share_one_graph_of_local_work(spell):
    want = whole(gradients(plain := blocks()))

    def run():
        backend, net = Backend(), copy.deepcopy(plain)
        net = spell(net, lambda m: ms.parallelize(m, PLAN), backend=backend, fullgraph=True)
        gradients(net)
        net.zero_grad()
        with ms.record() as seen:
            got = gradients(net)
        (graph,) = backend.graphs
        assert graph["aten.mm"] == 2 and graph["mstorch.redistribute"] == 2
        assert [c.kind for c in seen.collectives] == ["all_reduce"] * 4
        return whole(got)

    for got in ms.simulate(run, 2):
        close(got, want)


SEQUENCES = {**PLAN, "*.norm": "sequence_parallel"}


@pytest.mark.parametrize(
    ("plan", "world", "options"),
    [
        (PLAN, 4, {"tp_size": 2}),
        (SEQUENCES, 3, {}),
        ({}, 2, {"fsdp_size": 2}),
        ({}, 2, {"fsdp_size": 2, "local_batches": True}),
        (PLAN, 2, {"local_batches": True}),
        ({}, 2, {"pp_size": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gpipe")
def test_training_equals_one_device(graphs, plan, world, options):
    compare(trained, blocks(), compiled(plan, **options), world, atol=1e-4)


@needs_dynamo
def test_a_derived_backward_with_dropped_weights():
    compare(gradients, nn.Sequential(Block()), compiled({}, "aot_eager", fsdp_size=2))


def test_weights_keep_their_buckets_and_no_sync(graphs):
    def run():
        net = compiled({})(blocks())
        with net.no_sync():
            gradients(net)
            with ms.record() as quiet:
                net(X).sum().backward()
        with ms.record() as seen:
            net(X).sum().backward()
        return [sum(c.phase == "backward" for c in each.collectives) for each in (quiet, seen)]

    assert ms.simulate(run, 2) == [[0, 1]] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_a_block_recomputes_the_same_graph(graphs, reentrant):
    net = nn.Sequential(Block())
    net[0].reentrant = reentrant
    compare(gradients, net, compiled())


def test_autocast_casts_sharded_weights_before_they_are_gathered(graphs):
    def program(net):
        with torch.autocast(next(net.parameters()).device.type, torch.bfloat16):
            out = net(X)
        out.square().sum().backward()
        return [out, *(weight.grad for weight in net.parameters())]

    compare(program, blocks(), compiled({}, fsdp_size=2), rtol=0.05, atol=0.5)


class Changing(Block):
    calls, shift = 0, 0.0

    def forward(self, x):
        self.calls += 1
        self.kept = self.up(x)
        return super().forward(x) + (self.shift if self.training else -1)


def test_nothing_goes_stale(graphs):
    other = nn.Sequential(Changing()).state_dict()

    def program(net):
        results = [net(X), net.eval()(X), net.train()(X[:3, :2])]
        net[0].shift = 2.0
        results.append(net(X))
        hook = net[0].up.register_forward_hook(lambda module, args, out: out.tanh())
        results += [net(X), net[0].kept]
        hook.remove()
        net.load_state_dict(other)
        with torch.no_grad():
            results.append(net(X))
        assert net[0].calls == 6 and not results[-1].requires_grad
        return results

    compare(program, nn.Sequential(Changing()), compiled())


def test_slices_of_a_dataset_share_a_graph(graphs):
    rows = torch.cat([X, -X, 2 * X])
    compare(lambda net: [net(part) for part in rows.split(4)], blocks()[:1], compiled())
    assert len(graphs) == 2  # one for each rank


class Forgetful(Block):
    """Like a model's collected outputs, its extra result is kept only in forward."""

    def branch(self, x):
        extra, kept, self.kept = self.up(x).exp(), self.kept, None
        if kept is not None:
            kept.append(extra)
        return super().branch(x)


def test_a_recomputation_repeats_the_graph_of_its_forward(graphs):
    def program(net):
        net[0].reentrant, net[0].kept = False, (kept := [])
        return [*gradients(net), *kept]

    compare(program, nn.Sequential(Forgetful()), compiled(strict=True))
    assert len(graphs) == 4  # on each rank, the checkpoint and the rest of the block


class Branching(Block):
    def forward(self, x):
        h = self.branch(x)
        first = h[:, 0]
        if h.sum() > 0:
            x = x * 2
        first.mul_(3)
        return x + h


def test_a_break_warns_once_with_its_line_or_raises(graphs):
    net = nn.Sequential(Branching(), Branching())
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        compare(gradients, net, compiled(fullgraph=False))
    line = Branching.forward.__code__.co_firstlineno
    for text in (f"py:{line + 3} needs a tensor's values", f"py:{line + 5} writes to a tensor"):
        assert sum(text in str(warning.message) for warning in seen) == 2  # one for each rank
    with pytest.raises(ms.ParallelError, match=r"fullgraph=True.*test_compiled.py:\d+"):
        compare(gradients, net, compiled())


def test_an_operator_is_eager_on_all_ranks_if_one_cannot_trace_it(graphs, monkeypatch):
    def kernel(x):
        return x * bool(x.abs().max() + 1) if x.numel() else x * 1

    class Sparing(Block):
        def forward(self, x):
            return self.down(dispatch(kernel, (self.up(x),)))

    monkeypatch.setitem(RULES, kernel, Rule("... -> ...", []))
    with pytest.warns(UserWarning, match="kernel at") as seen:
        build = compiled({}, fullgraph=False)
        compare(lambda net: net(X[:1]), nn.Sequential(Sparing()), build)
    assert len(seen) == 2


def test_past_the_recompile_limit_new_shapes_run_eagerly(graphs):
    def program(net):
        with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():
            return [net(X[:, :length]) for length in (5, 4, 3, 5)]

    with pytest.warns(UserWarning, match="recompile_limit"):
        compare(program, blocks(), compiled(fullgraph=False))
    assert len(graphs) == 2  # one for each rank


def test_what_cannot_be_compiled_at_all_says_so(graphs):
    def counted(net):
        with FlopCounterMode(display=False):
            return net(X)

    def in_composable_checkpoint(net):
        composable_checkpoint(net[0].up)
        return compiled(fullgraph=False)(net)

    with pytest.warns(UserWarning, match="under a dispatch mode"):
        compare(counted, blocks(), compiled())
    with pytest.warns(UserWarning, match="searched or loaded plan"):
        compare(gradients, blocks(), compiled("auto", fullgraph=False))
    with pytest.warns(UserWarning, match="is in a checkpoint"):
        compare(gradients, blocks()[:1], in_composable_checkpoint)


def test_llama_layers_with_checkpoints(graphs):
    def build(model):
        ms.parallelize(model, model.tp_plan).gradient_checkpointing_enable()
        for i, layer in enumerate(model.model.layers):
            model.model.layers[i] = torch.compile(layer, backend="eager", fullgraph=True)
        return model

    compare(lambda model: fine_tuned(model, 2), llama(), build, atol=1e-4)


def test_dropout_draws_one_devices_masks_in_each_step(graphs):
    def program(model):
        torch.manual_seed(1)
        return fine_tuned(model, 2)

    def build(model):
        return torch.compile(ms.parallelize(model, GPT2_PLAN), backend="eager", fullgraph=True)

    model = gpt2(dropout=0.2)
    (want,) = ms.simulate(lambda: whole(program(ms.parallelize(copy.deepcopy(model), {}))), 1)
    compare(program, model, build, want=want, atol=1e-4)


@needs_dynamo
@pytest.mark.slow
def test_inductor():
    compare(gradients, blocks(), compiled(SEQUENCES, "inductor"), atol=1e-4)


FIRST_USE = """
import sys, torch, mstorch
model = mstorch.parallelize(torch.nn.Linear(2, 2), {})
assert "torch._dynamo" not in sys.modules
model.compile(backend=lambda graph, _: print(graph.code) or graph, fullgraph=True)
model(torch.ones(2, 2))
"""


@needs_dynamo
@pytest.mark.slow
def test_dynamo_may_be_imported_after_parallelize():
    assert "aten.mm" in subprocess.check_output([sys.executable, "-c", FIRST_USE], text=True)


@needs_dynamo
@pytest.mark.parametrize("world, width", [(2, 6), (3, 2)])
def test_a_softmax_along_a_sharded_dimension_is_in_the_graph(world, width, graphs):
    class Scores(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.softmax(-1) + y.log_softmax(-1) * y.logsumexp(-1, True)

    def build(net):
        compile_each(ms.parallelize(net, {"0": "colwise"}))
        return net

    torch.manual_seed(0)
    compare(trained, nn.Sequential(Scores(X.shape[-1], width)), build, world, atol=1e-4)
