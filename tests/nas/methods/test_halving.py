from parsearch.nas.methods.halving import Entrant, race, rounds


def test_halving():
    assert rounds(9, 10) == [(9, 10), (4, 20), (2, 40)]
    assert rounds(1, 10) == []
    # The scores flip in the last round; one entrant diverges.
    scripted, retired = {1: [None], 2: [3], 3: [1, 9], 4: [2, 5]}, []
    order = race(
        [Entrant((name,), "") for name in scripted],
        2,
        lambda running, steps: [scripted[entrant.path[0]].pop(0) for entrant in running],
        retired.append,
    )
    assert [(*e.path, e.steps) for e in order] == [(4, 4), (3, 4), (2, 2), (1, 2)]
    assert retired == order[:0:-1]


def test_the_best_control_reaches_the_last_rung():
    entrants = [Entrant((k,), "", control=k in (5, 7)) for k in range(8)]
    order = race(entrants, 1, lambda running, _: [e.path[0] for e in running], lambda _: None)
    assert [(*e.path, e.steps) for e in order[:5]] == [(0, 4), (5, 4), (1, 2), (2, 2), (3, 1)]
