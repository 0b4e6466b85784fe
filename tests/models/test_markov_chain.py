import numpy as np
import pandas as pd
import pytest

import dubio
from dubio.models import MarkovChain
from tests.checks import check_close


def test_a_two_state_chain_has_the_known_stationary_distribution_however_rare():
    for a, b in ((0.2, 0.5), (1e-18, 0.3)):
        check_close(MarkovChain([[1 - a, a], [b, 1 - b]]).stationary(), np.array([b, a]) / (a + b), atol=0)


@pytest.mark.parametrize("seed", range(40))
def test_ergodicity_is_a_positive_power_and_the_limit_is_stationary(seed):
    rng, size = np.random.default_rng(seed), 2 + seed % 4
    weights = rng.random((size, size)) * (rng.random((size, size)) < 0.25) + np.eye(size)[rng.permutation(size)]
    matrix = weights / weights.sum(1, keepdims=True)
    chain = MarkovChain(matrix)
    assert chain.is_ergodic() == (np.linalg.matrix_power(matrix, (size - 1) ** 2 + 1) > 0).all()
    if chain.is_ergodic():
        check_close(chain.distribution(np.eye(size)[0], 100_000), chain.stationary(), 1e-8)


def test_periods_and_separate_classes():
    assert [MarkovChain(m).is_ergodic() for m in ([[0, 1], [1, 0]], np.full((2, 2), 0.5), np.eye(2))] == [
        False,
        True,
        False,
    ]
    for matrix in ([[0, 1], [1, 0]], np.full((2, 2), 0.5)):
        check_close(MarkovChain(matrix).stationary(), 0.5)
    check_close(MarkovChain([[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]]).stationary(), [0, 0.5, 0.5])
    with pytest.raises(dubio.InputError, match="many stationary"):
        MarkovChain(np.eye(2)).stationary()


def test_a_biased_cycle_is_stationary_without_detailed_balance_but_its_metropolis_chain_has_it():
    proposal, target = 0.8 * np.roll(np.eye(3), 1, 1) + 0.2 * np.roll(np.eye(3), -1, 1), np.array([0.5, 0.3, 0.2])
    check_close(MarkovChain(proposal).stationary(), 1 / 3)
    assert not MarkovChain(proposal).has_detailed_balance()
    moves = np.minimum(proposal, proposal.T * target / target[:, None])
    assert MarkovChain(moves + np.diag(1 - moves.sum(1))).has_detailed_balance(target)


def test_a_tables_columns_and_a_start_follow_its_rows_by_name():
    chain = MarkovChain(pd.DataFrame([[0.1, 0.9], [0.5, 0.5]], index=["dry", "wet"], columns=["wet", "dry"]))
    check_close(chain.distribution(pd.Series({"wet": 0, "dry": 1})), [0.9, 0.1])


def test_a_bad_row_is_named():
    with pytest.raises(dubio.InputError, match="in row 1"):
        MarkovChain([[1, 0], [0.5, 0.6]])
