"""A plan as a web page, and strict plans."""

import random
from html.parser import HTMLParser

import pytest
import torch

import mstorch as ms
from mstorch import nn, ops
from mstorch._planning.folding import folded
from mstorch._planning.report import Collective, Op, Plan
from pipelines.nets import PLAN, Net, batch
from support import Fn, cut, normal, on_ranks

EVIL = "<script>alert('&')</script>"


class Parsed(HTMLParser):
    """The tags of a page, and the text of each table row under each heading."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.sections, self.rows = [], {}, [""]
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "tr":
            self.rows.append("")

    def handle_data(self, data):
        if self.tags and self.tags[-1][0] == "h2" and data.strip():
            self.rows = self.sections[data] = [""]
        else:
            self.rows[-1] += f"{data}|"


def no_rule(x):
    return torch.linalg.matrix_exp(x)


@pytest.fixture(scope="module")
def plan():
    def loss(self, x):
        return no_rule(self.down(self.up(x, self.a), self.b)).sum()  # <b>bold</b>

    up, down = ops.MatMul().shard(((2, 1), (1, 2))), ops.MatMul().shard(((2, 2), (2, 1)))
    net = Fn(loss, up=up, down=down, a=normal(4, 65), b=normal(65, 8))
    up.name = net.a.name = EVIL
    up.shard(up.in_strategy)
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    step = nn.TrainOneStepCell(net, nn.Adam(net.trainable_params()))
    return ms.explain(step, ms.Tensor(normal(8, 4)))


def test_the_page_needs_nothing_else_and_escapes_names(plan, tmp_path):
    text = plan.to_html(tmp_path / "plan.html")
    assert (tmp_path / "plan.html").read_text(encoding="utf-8") == text
    page = Parsed(text)
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in page.tags}
    ids = {f"#{attrs['id']}" for _, attrs in page.tags if "id" in attrs}
    assert {attrs["href"] for _, attrs in page.tags if "href" in attrs} == ids
    assert all(EVIL in "".join(page.sections[head]) for head in ("Steps", "Parameters"))
    assert "# <b>bold</b>" in page.sections["Steps"][2]
    ((tag, attrs),) = Parsed(plan._repr_html_()).tags
    assert tag == "iframe" and attrs["srcdoc"] == text


def test_it_shows_blocks_causes_memory_and_fallbacks(plan):
    page = Parsed(plan.to_html()).sections
    costliest = page["Costliest collectives"][2:]
    assert costliest[0].startswith("1.5 KiB") and "gradients" in costliest[0]
    assert any("redistributes from [8/2, 8] sum of 2 to [8/2, 8/2]" in row for row in costliest)
    assert page["Memory per rank"][2].startswith("0,2|1.5 KiB|3.1 KiB")
    assert page["Memory per rank"][3].startswith("1,3|1.5 KiB|3.0 KiB")
    assert ["matrix_exp" in row for row in page["Steps"] if "runs replicated" in row] == [True]
    assert "ranks 0,1|0,1|ranks 2,3|2,3|" in page["Parameters"][-1]


def test_a_page_for_many_devices_stays_small():
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=1024)
    net = Fn(lambda self, x: cut(x, 16, 32).exp())
    text = ms.explain(net, torch.empty(64, 64)).to_html()
    assert len(text) < 30_000 and "(first blocks)" in text


def test_repeated_layers_fold_with_their_collectives():
    def page(depth):
        ms.set_auto_parallel_context(device_num=2)
        with torch.device("meta"):
            net = ms.parallelize(Net(depth=depth), PLAN)
        return ms.explain(net, *batch()).to_html()

    short, long = Parsed(page(3)), Parsed(page(32))
    assert len(long.tags) == len(short.tags)
    assert sum("32 \N{MULTIPLICATION SIGN} " in row for row in long.sections["Steps"]) == 1
    assert sum("all_reduce" in row for row in long.sections["Steps"]) == 1
    assert sum("and 31 more like it" in row for row in long.sections["Parameters"]) == 4


def unfolded(parts):
    for part in parts:
        if isinstance(part, int):
            yield part
        else:
            yield from [*unfolded(part.body)] * part.times


def test_folding_loses_no_item():
    rng = random.Random(0)

    def sequence(depth):
        if not depth:
            return [rng.randrange(4)]
        return [x for _ in range(3) for x in sequence(depth - 1) * rng.choice((1, 1, 2, 5))]

    for items in (sequence(3) for _ in range(50)):
        assert [items[i] for i in unfolded(folded(items))] == items
    assert folded("xabcabcabcy") == [0, (1, 3, 3, [1, 2, 3]), 10]


def test_steps_that_never_repeat_are_cut_off_and_counted():
    steps = [Op("add", f"f.py:{line}", (), ()) for line in range(1200)]
    steps += [Op("mul", "f.py:1", (), ()), Collective("send", "forward", 4, "f.py:1", 2)] * 10
    assert "220 more steps follow" in Plan(2, 0, steps).to_html()


def test_a_pipeline_shows_its_stages_and_where_weights_are():
    ms.set_auto_parallel_context(device_num=4)
    net = ms.parallelize(Net(), PLAN, pp_size=2, micro_batches=4)
    page = Parsed(ms.explain(net, *batch()).to_html()).sections
    assert "20% of their time" in page["Pipeline"][0] and len(page["Pipeline"]) == 4
    assert any(
        "blocks.2.up.weight" in r and "[12/2, 6] on stage 1" in r for r in page["Parameters"]
    )


def test_strict_refuses_only_what_would_gather():
    def run():
        no_rule(cut(normal(4, 4), 1, 1))
        with pytest.raises(ms.StrategyError, match=r"exp at test_plan_page.py:\d+ has no rule"):
            no_rule(cut(normal(4, 4), 2, 1))
        return True

    assert on_ranks(run, 2, strict=True) == [True, True]
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2)
    net, x = Fn(lambda self, x: no_rule(cut(x, 2, 1))), torch.empty(4, 4)
    assert ms.explain(net, x).ops[-1].fallback
    with pytest.raises(ms.StrategyError, match=r"\[4/2, 4\], and strict=True refuses"):
        ms.explain(net, x, strict=True)
