"""Blocks take tensors and plain values, so that the compiler can take them as they are."""

from dataclasses import fields, is_dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from parsearch import nas
from parsearch.search_spaces import Span
from parsearch.supernet import Memory, Model
from parsearch.supernet.route import run_route, run_slot

TOKENS = torch.randint(9, (2, 48), generator=torch.Generator().manual_seed(0))


def build(architecture, preset, **settings):
    torch.manual_seed(0)
    config = nas.load_config(preset, {"model": {"d_model": 16} | settings}).model
    return Model(architecture, config, 9)


def losses(model, memory):
    return torch.cat([model.loss(part, part, memory) for part in TOKENS.split(8, 1)], 1)


@pytest.mark.parametrize(
    ("preset", "settings", "memory"),
    [("tiny", {}, 0), ("modern", {}, 8), ("tiny", {"positions": "relative"}, 8)],
)
@pytest.mark.parametrize(
    ("block", "architecture"),
    [("s", "(sf)x3"), ("r", "s(r[mean]f)x3"), ("c", "(cf)x3"), ("f", "fsfrf")],
)
@pytest.mark.slow
def test_blocks_of_one_kind_share_one_whole_graph(block, architecture, preset, settings, memory):
    model, graphs = build(architecture, preset, **settings), []
    expected = losses(model, Memory(Span(memory)))

    def count(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    for each in model.blocks:
        if each.letter == block:
            each.compile(backend=count, fullgraph=True, dynamic=False)
    torch.testing.assert_close(losses(model, Memory(Span(memory))), expected)
    # The first segment has no past yet, so a mixer has another graph for it.
    assert len(graphs) == (2 if memory and block != "f" else 1)


def leaves(value):
    for leaf in tree_leaves(value):
        if is_dataclass(leaf):
            yield from leaves([getattr(leaf, field.name) for field in fields(leaf)])
        else:
            yield leaf


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_a_slot_gets_no_module_and_leaves_its_context_alone(positions):
    def run(slot, x, context):
        before = list(leaves(context))
        passed = run_slot(slot, x, context)
        assert not any(isinstance(leaf, nn.Module) for leaf in before)
        assert list(map(id, leaves(context))) == list(map(id, before))
        return passed

    model = build("srcfwamd", "tiny", positions=positions)
    with model.routed_by(partial(run_route, run=run)):
        losses(model, Memory(Span(8)))
