from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parsearch.search_spaces import Architecture, InputError, interleaved, par, sandwich
from parsearch.search_spaces.patterns import repeated, stretched

NAMES = ["s", "f", "r", "f[inner=8]", "r[mean=true]"]
# Pairs of a string and the blocks that it stands for, built without the parser.
trees = st.recursive(
    st.sampled_from(NAMES).map(lambda name: (name, [name])),
    lambda inner: st.tuples(st.lists(inner, min_size=1, max_size=3), st.integers(1, 4)).map(
        lambda group: (
            f"({' '.join(text for text, _ in group[0])})x{group[1]}",
            [name for _, names in group[0] for name in names] * group[1],
        )
    ),
    max_leaves=6,
).filter(lambda tree: len(tree[1]) <= 200)


def flat(architecture):
    return "".join(map(str, architecture))


@given(trees)
def test_groups_expand_as_written(tree):
    assert flat(Architecture(tree[0])) == "".join(tree[1])


@given(st.lists(trees, min_size=1, max_size=3))
def test_print_and_parse_round_trip(parts):
    architecture = Architecture("".join(text for text, _ in parts))
    assert Architecture(str(architecture)) == architecture
    assert len(str(architecture)) <= len(flat(architecture))


@given(st.text("sfirx×*()[]=, 0129meanİ²\n", max_size=20))
def test_any_text_parses_or_is_refused_clearly(text):
    try:
        architecture = Architecture(text)
    except InputError as error:
        assert str(error).endswith("^")
    else:
        assert Architecture(str(architecture)) == architecture


@pytest.mark.parametrize(
    "text", ["(sf)x16", "(sfff)x6(f)x8", "(sff)x5(f)x9", "(s)x6(sf)x10(f)x6", "(rf)x12", "i"]
)
def test_published_strings_print_as_they_stand(text):
    assert str(Architecture(text)) == text


@pytest.mark.parametrize(
    "text", ["(SFFF)×6 f×8", " ( s f f f ) * 6 (f)X8", "((sf*3)x2)x3 ii f x 8", "(sifff)x06fx8"]
)
def test_other_spellings(text):
    assert str(Architecture(text)) == "(sfff)x6(f)x8"


def test_options_are_canonical():
    assert str(Architecture("R[ MEAN ] r[mean=false] f[inner = 016]")) == "r[mean=true]rf[inner=16]"


@pytest.mark.parametrize(
    ("text", "character", "cause"),
    [
        ("", 1, "Expected a block"),
        ("(sf)x", 6, "repeat count"),
        ("(sf)x0", 6, "repeat count"),
        ("(sq)x2", 3, "'q' is not a block"),
        ("s(sf", 2, "never closed"),
        ("sf)", 3, "closes nothing"),
        ("s()", 3, "Expected a block"),
        ("f[iner=4]", 3, "Did you mean 'inner'"),
        ("f[inner=0]", 3, "greater than or equal to 1"),
        ("f[inner=1,inner=2]", 11, "twice"),
        ("f[inner=1", 10, "or ']'"),
        ("f(s)x999999999", 2, "1,024 blocks"),
        ("sx" + "9" * 5000, 1, "1,024 blocks"),
        ("(((sx99)x99)x99)x99", 3, "1,024 blocks"),
        ("(" * 9999 + "s" + ")" * 9999, 17, "16 deep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_point_at_the_character(text, character, cause):
    with pytest.raises(InputError, match=cause) as caught:
        Architecture(text)
    message, _, caret = str(caught.value).split("\n")
    assert f"character {character}." in message
    assert caret.index("^") == character + 1


def test_patterns_give_the_published_strings():
    assert str(interleaved(16)) == "(sf)x16"
    assert str(sandwich(16, 6)) == "(s)x6(sf)x10(f)x6"
    assert str(par(32, 5)) == "(sfff)x6(f)x8"
    assert str(par(36, 5)) == "(sff)x7(f)x15"
    assert par(24, 5) == Architecture("(sffff)x4(f)x4")


@given(st.integers(2, 80).flatmap(lambda n: st.tuples(st.just(n), st.integers(2, n))))
def test_the_par_rule_keeps_its_depth_and_share(case):
    sublayers, ratio = case
    assert len(par(sublayers, ratio)) == sublayers
    assert par(sublayers, ratio).attention_count == sublayers // ratio


@pytest.mark.parametrize(
    "make", [lambda: interleaved(0), lambda: sandwich(2, 3), lambda: par(4, 5)]
)
def test_impossible_patterns_are_refused(make):
    with pytest.raises(InputError):
        make()


@pytest.mark.parametrize(
    ("grow", "slots", "expected"),
    [(repeated, 8, "ccsfccsf"), (repeated, 10, "ccsfccccsf"), (stretched, 8, "ccccssff")],
)
def test_a_string_grows(grow, slots, expected):
    assert grow(Architecture("ccsf"), slots) == Architecture(expected)


@given(st.text("sfc", min_size=1, max_size=9), st.integers(0, 30))
def test_a_grown_string_keeps_its_ends_and_its_order(text, more):
    for grow in repeated, stretched:
        grown = "".join(map(str, grow(Architecture(text), len(text) + more)))
        assert (len(grown), grown[0], grown[-1]) == (len(text) + more, text[0], text[-1])
    assert [k for k, _ in groupby(grown)] == [k for k, _ in groupby(text)]
