"""A part of the benchmark's gallery: programs as modellers write them, against plain Pyro."""

import pytest

from benchmarks.gallery import EXAMPLES
from benchmarks.gallery.comparison import compare

QUICK = [
    "batting_averages",
    "censored_student_t",
    "change_point_at_a_continuous_time",
    "codes_of_a_trained_decoder",
    "contrib_inducing_points",
    "dawid_skene",
    "garch_in_place",
    "imputed_covariate",
    "interval_censored_gamma_delays",
    "keplers_equation_by_newtons_method",
    "n_mixture",
    "perceptron_as_a_module",
    "renewal_equation",
    "second_order_chain",
    "two_compartments_with_repeated_doses",
]


@pytest.mark.parametrize("name", QUICK)
def test_it_compiles_and_agrees_with_plain_pyro(name):
    found = compare(EXAMPLES[name], timed=False)
    assert found["compiled"], found["reason"]
    assert found["agrees"], found
