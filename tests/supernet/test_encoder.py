import math

import pytest
import torch

from parsearch.search_spaces import Architecture, Arrangement, InputError
from parsearch.search_spaces.architecture import parse_blocks
from parsearch.supernet import Model, ModelConfig, Supernet, admin

positions = pytest.mark.parametrize("positions", ["learned", "rotary"])
TOKENS = torch.randint(20, (3, 9), generator=torch.Generator().manual_seed(0))
REAL = torch.arange(9) < torch.tensor([[9], [5], [1]])


def config(**settings):
    return ModelConfig(**{"d_model": 16, "encoder": True, "max_length": 12} | settings)


def encoder(architecture="sfrfs", **settings):
    torch.manual_seed(0)
    return Model(architecture, config(**settings), 20).eval()


@positions
def test_a_token_sees_later_ones(positions):
    model, changed = encoder(positions=positions), TOKENS.clone()
    changed[:, -1] = (changed[:, -1] + 1) % 20
    assert (model(TOKENS)[:, 0] - model(changed)[:, 0]).abs().amax(1).min() > 1e-5


@positions
@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_padded_row_equals_that_row_alone(positions, norm):
    model = encoder(positions=positions, norm=norm)
    padded = model(TOKENS, arrangement=Arrangement(REAL))
    for row, real, found in zip(TOKENS, REAL, padded, strict=True):
        torch.testing.assert_close(found[real], model(row[real][None])[0])


@positions
def test_tokens_that_keep_their_places_may_stand_in_any_order(positions):
    model, order = encoder(positions=positions), torch.randperm(9).expand(3, 9)
    shuffled = model(TOKENS.gather(1, order), arrangement=Arrangement(places=order))
    torch.testing.assert_close(shuffled, model(TOKENS)[:, order[0]])


def test_a_row_longer_than_the_learned_positions_is_refused():
    with pytest.raises(InputError, match="learned 12 positions"):
        encoder(positions="learned")(torch.zeros(1, 13, dtype=torch.long))


@pytest.mark.parametrize("settings", [{}, {"norm": "post", "admin": True}, {"head": "span"}])
def test_a_one_hot_supernet_equals_its_model(settings):
    supernet = Supernet(parse_blocks("sfir"), 4, config(**settings), 20).eval()
    path, arrangement = [0, 2, 3, 1], Arrangement(REAL, (TOKENS > 9).long())
    soft = supernet(TOKENS, None, supernet.mixture(torch.eye(4)[path]), arrangement)
    torch.testing.assert_close(soft, supernet.extract(path)(TOKENS, arrangement=arrangement))


def test_a_menu_builds_only_its_blocks():
    menu = [[True, False, True], [False, True, True]]
    supernet = Supernet(parse_blocks("sfi"), 2, config(), 20, menu=menu)
    sizes = [sum(p.numel() for p in m.blocks.parameters()) for m in (supernet, encoder("sf"))]
    assert sizes[0] == sizes[1]
    assert supernet.extract(supernet.allowed_logits.argmax(1)).architecture == Architecture("sf")


def test_admin_follows_its_formula():
    model = encoder("sfsf", norm="post", admin=True)
    plain, arrangement = encoder("sfsf", norm="post"), Arrangement(REAL)
    admin.profile(model, lambda: model(TOKENS, arrangement=arrangement))
    seen = []
    for block in model.blocks:
        block.register_forward_hook(lambda *call: seen.append(call))
    model.eval()(TOKENS, arrangement=arrangement)
    expected = 1.0
    for (block, (x, context), y), twin in zip(seen, plain.blocks, strict=True):
        torch.testing.assert_close(block.shortcut, torch.full([16], expected))
        branch = twin.transform(x, context)
        torch.testing.assert_close(y, twin.norm(expected * x + branch))
        expected = math.sqrt(((expected * x)[REAL].var() + branch[REAL].var()).item())
    assert expected > 1.2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"admin": True}, "post-norm"),
        ({"positions": "relative"}, "only look back"),
        ({"positions": "learned", "encoder": False}, "for encoders"),
    ],
)
def test_conventions_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        config(**settings)
