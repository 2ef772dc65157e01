import gc
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from parsearch import nas
from parsearch.evaluate.tasks.causal import CausalLM
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.nas.config.search import PhaseConfig
from parsearch.nas.costs.budgets import search_space
from parsearch.nas.costs.table import CostTable
from parsearch.nas.methods.gumbel import Marginals, expected_ticks
from parsearch.nas.methods.phases import ARCHITECTURE, WARM_UP, WEIGHTS, plan
from parsearch.nas.methods.racing import search_seed
from parsearch.nas.methods.searcher import Searcher
from parsearch.nas.trials.trial import TrialContext
from parsearch.search_spaces import Architecture

TABLE = CostTable(
    metric="latency", tick=0.1, base=2, blocks={"s": 13, "f": 10, "r": 15}, handover={"s": 3}
)
NOISE = np.random.default_rng(0).integers(8, size=2000)
methods = pytest.mark.parametrize("method", ["par", "race"])


@pytest.fixture
def searcher(tmp_path_factory):
    def build(method, text=NOISE, seed=0, **overrides):
        settings = {"search.method": method, "search.slots": 4, "search.judging_batches": 2}
        settings["search.race"] = {"entrants": 3, "shortlist": 10}
        config = nas.load_config(
            "smoke", settings | {k.replace("__", "."): v for k, v in overrides.items()}
        )
        checkpointer = Checkpointer(tmp_path_factory.mktemp("search"))
        context = TrialContext(
            config, {"train": text}, CausalLM(vocabulary=8), torch.device("cpu"), checkpointer
        )
        return Searcher(context, {config.search.budget: search_space(TABLE, config.search)}, seed)

    return build


@given(st.integers(2, 500), st.floats(0, 0.99), st.integers(1, 30), st.floats(0.01, 1))
def test_a_plan_uses_all_steps_and_trains_both(steps, frozen, cycles, share):
    phases = plan(steps, PhaseConfig(frozen=frozen, cycles=cycles, share=share))
    assert sum(length for _, length in phases) == steps
    assert (phases[0][0], phases[-1][0]) == (WARM_UP, ARCHITECTURE)


def test_the_papers_plan():
    phases = plan(40000, PhaseConfig(cycles=6))
    assert phases == [(WARM_UP, 10000), *[(WEIGHTS, 4000), (ARCHITECTURE, 1000)] * 6]


@methods
@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_each_phase_leaves_the_others_parameters_bit_identical(searcher, method, positions):
    search = searcher(method, train__weight_decay=0.1, train__memory=8, model__positions=positions)

    def snapshot():
        weights = torch.nn.utils.parameters_to_vector(search.supernet.weights())
        return weights, search.supernet.logits.clone()

    for phase in [WARM_UP, ARCHITECTURE, WEIGHTS, ARCHITECTURE, WEIGHTS]:
        before = snapshot()
        search.alternation.update(phase)
        unchanged = list(map(torch.equal, before, snapshot()))
        assert unchanged == [phase == ARCHITECTURE, phase != ARCHITECTURE]
        assert all(parameter.grad is None for parameter in search.supernet.parameters())


def test_the_phases_read_disjoint_text(searcher):
    search = searcher("par", np.arange(1000))
    assert search.fitted.items.tolist() == list(range(800))
    assert search.held_out.items.tolist() == list(range(800, 1000))


@methods
@pytest.mark.slow
def test_one_seed_gives_one_result(searcher, method):
    first, again, other = (
        search_seed([searcher(method, seed=seed, model__dropout=0.1, search__budget=0.8)]).fields
        | {"times": 0}
        for seed in (0, 0, 1)
    )
    assert first == again
    assert first["logits"] != other["logits"]


@methods
def test_attention_is_kept_where_the_task_needs_it(searcher, method):
    # One of three tokens alternates with a separator for a while.
    runs = [[token, 6] * 16 for token in np.random.default_rng(0).permutation(np.arange(300) % 3)]
    result = search_seed(
        [
            searcher(
                method,
                np.concatenate(runs),
                search__steps=200,
                search__slots=3,
                search__budget=0.5 if method == "race" else None,
                search__blocks="sfi",
                search__par__stable=None,
                search__race__first_round=0,
                train__lr=0.005,
                train__batch_size=16,
                model__tie_embeddings=False,  # Tied and so narrow, it learns only by luck.
            )
        ]
    ).fields
    assert Architecture(result["architecture"]).attention_count >= 1
    assert Architecture(result["argmax"]).attention_count >= 1
    blind = np.log(3) / 2  # Without attention, any of the three may follow a separator.
    assert result["supernet_loss"]["discrete"] < blind - 0.2


def test_the_temperature_anneals_and_logits_wait_for_the_warm_up(searcher):
    search = searcher(
        "par", search__steps=41, search__par__stable=None, search__par__temperature=[4, 1]
    )
    search.train_supernet()
    assert [search.metrics[k]["temperature"] for k in (0, 20, 40)] == pytest.approx([4, 2, 1])
    moved = [np.ptp(entry["probabilities"]) > 0 for entry in search.metrics]
    assert moved.index(True) == [entry["phase"] for entry in search.metrics].index(ARCHITECTURE)


def test_convergence_needs_three_quarters_of_one_phase(searcher):
    method = searcher("par").method
    assert [method.converged(8, k) for k in range(8)] == [False] * 6 + [True] * 2
    assert not any(method.converged(8, k) for k in range(5))  # The phase before does not count.
    method.supernet.logits.data[0, 2] = 1
    assert not any(method.converged(8, k) for k in range(5, 8))


def test_a_converged_search_stops(searcher):
    result = search_seed([searcher("par", search__steps=100, search__par__stable=0.2)]).fields
    assert result["converged"]
    assert result["steps"] < 100


def test_the_latency_loss_prefers_cheap_blocks(searcher):
    settings = {"search__par__stable": None, "search__par__share": 1, "search__par__lr": 0.1}
    plain, thrifty = (
        search_seed([searcher("par", search__par__latency_loss=on, **settings)]).fields
        for on in (False, True)
    )
    assert np.mean(thrifty["probabilities"], 0)[2] > np.mean(plain["probabilities"], 0)[2] + 0.1


def test_expected_cost_is_the_mean_over_all_paths(searcher):
    search, weights = searcher("par"), torch.rand(4, 4, generator=torch.Generator()).softmax(1)
    expected = sum(
        weights[range(4), path].prod() * TABLE.ticks(search.method.space.architecture(path))
        for path in product(range(4), repeat=4)
    )
    torch.testing.assert_close(expected_ticks(TABLE, search.supernet, weights), expected)


@methods
def test_nothing_recommended_or_raced_exceeds_the_budget(searcher, method):
    result = search_seed([searcher(method, search__budget=0.55)]).fields
    assert all(entry["cost"] <= 0.55 for entry in [result, *result["race"]])
    assert (method == "race") == any("interleaved" in entry["origin"] for entry in result["race"])


def test_an_entrant_that_diverges_loses_and_the_race_goes_on(searcher):
    recipe = {"optimizer": "adamw", "lr": 0.01}
    result = search_seed(
        [searcher("race", train__optimizer="sgd", train__lr=1e30, search__recipe=recipe)]
    ).fields
    assert {entry["losses"][0] for entry in result["race"]} == {None}


def test_architecture_steps_compute_no_gradient_for_weights(searcher):
    def flops(phase):
        with FlopCounterMode(display=False) as counter:
            searcher("par", search__blocks="fi").alternation.update(phase)
        return counter.get_total_flops()

    # Of a layer's three products, one gives its weights' gradient. The first needs no input's.
    assert 0.55 < flops(ARCHITECTURE) / flops(WEIGHTS) < 2 / 3


@methods
def test_no_tensors_pile_up(searcher, method):
    search = searcher(method, train__memory=8)

    def tensors_after(steps):
        for step in range(steps):
            search.alternation.update(ARCHITECTURE if step % 2 else WEIGHTS)
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    assert tensors_after(60) + 20 > tensors_after(40)


def test_a_budgeted_mixture_has_the_gradient_of_a_softmax_over_strings(searcher):
    method = searcher("par", search__budget=0.8, search__par__within_budget=True).method
    space, logits = method.space, torch.randn(4, 4, dtype=torch.float64, requires_grad=True)
    chosen = torch.eye(4, dtype=torch.float64)[torch.tensor(space.best(space.uniform, 999))]
    sums = (chosen * (logits + torch.from_numpy(space.even_blocks))).sum((1, 2))
    naive, found = torch.tensordot(sums.softmax(0), chosen, 1), Marginals.apply(logits, space)
    torch.testing.assert_close(found, naive)
    upstream = torch.randn_like(logits)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits, upstream) for y in (found, naive)))
