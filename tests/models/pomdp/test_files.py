import re
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dubio
from dubio import models
from dubio.models.pomdp import parser
from tests.agents.pomdp.problems import check_same, distributions, random_pomdp
from tests.checks import check_close

TIGER = """# Two doors
discount: 0.95
values: reward
states: tiger-left tiger-right
actions: listen open-left open-right
observations: hear-left hear-right

T: * uniform
T: listen
identity
O: * uniform
O: listen
0.85 0.15
0.15 0.85
R: * : * : * : * 10  # unless a later line says otherwise
R: listen : * : * : * -1
R: open-left : tiger-left : * : * -100
R: 2 : 1 : * : * -100
"""
THREE = "discount: 1 states: a b c actions: 1 observations: 1\n{}\nT: * identity O: * uniform"
QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def parse(text):
    return models.POMDP(**parser.parse(text))


@pytest.mark.parametrize(
    "contents",
    [
        TIGER.encode(),
        TIGER.replace("\n", "\r\n").encode("utf-8-sig"),
        TIGER.replace("\n", "\r").encode(),
        TIGER.replace("Two", "caf\xe9 \x85 T: \x0c 1").encode("latin-1"),
        TIGER.replace(" : ", ":").replace(": ", ":").encode(),
        TIGER.replace(":", "\t:\n").replace("0.85 ", "+8.5E-1\n").replace("0.15", ".15").strip().encode(),
        re.sub("#.*", "", TIGER).replace("\n", " ").encode(),
        TIGER.replace("values: reward\n", "").encode(),
        TIGER.replace("reward", "cost")
        .replace("* 10", "* -10")
        .replace("* -1\n", "* 1\n")
        .replace("-100", "1e2")
        .encode(),
    ],
)
def test_every_spelling_is_the_same_tiger(contents, tmp_path):
    (tmp_path / "t.pomdp").write_bytes(contents)
    check_same(pomdp := models.POMDP.read(tmp_path / "t.pomdp"), models.POMDP.tiger())
    assert pomdp.actions == ("listen", "open-left", "open-right")


@pytest.mark.parametrize("names", [("T", "O", "R"), ("start", "include", "uniform"), ("states", "2", "reset")])
def test_names_may_look_like_keywords(names):
    text = TIGER.replace("tiger-left", names[0]).replace("listen", names[0]).replace("tiger-right", names[2])
    check_same(parse(text.replace("hear-left", names[1]).replace("hear-right", names[0])), models.POMDP.tiger())


@pytest.mark.parametrize(
    ("line", "weights"),
    [
        ("", [1, 1, 1]),
        ("start: uniform", [1, 1, 1]),
        ("start: b", [0, 1, 0]),
        ("start: 2", [0, 0, 1]),
        ("start: 0 1\n0", [0, 1, 0]),
        ("start: a c", [1, 0, 1]),
        ("start: 0.33333 0.33333 0.33333", [1, 1, 1]),
        ("start include: a 2 a", [1, 0, 1]),
        ("start  exclude : 0", [0, 1, 1]),
    ],
)
def test_the_forms_of_the_start(line, weights):
    pomdp = parse(THREE.format(line) + " T: 0 : b reset")
    check_close(pomdp.start, np.divide(weights, sum(weights)))
    check_close(pomdp.transitions[:, 0], [[1, 0, 0], pomdp.start, [0, 0, 1]])


def test_coarse_rounding_is_rescaled_with_a_warning():
    with pytest.warns(UserWarning, match=r"line 3: .* state 'b' sum to 0.999;"):
        check_close(parse(THREE.format("") + " T: 0 : b 0.333 0.333 0.333").transitions[1, 0], [1 / 3] * 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.15 0.85", "0.15 0.75", r"line 14: the O probabilities for action 'listen' and state 'tiger-right'.* 0.9,"),
        ("0.15 0.85", "0.15", "line 12: 'O: listen' needs 4 numbers, but has 3"),
        ("0.15 0.85", "0.15 0.85 0", "line 12: 'O: listen' needs 4 numbers, but has 5"),
        ("0.15 0.85", "-0.15 1.15", "line 14: -0.15 is not a probability"),
        ("0.15 0.85", "0,15 0,85", "line 14: '0,15' is neither"),
        ("* -1\n", "* nan\n", "line 16: 'nan'"),
        ("* -1\n", "* 1_0\n", "line 16: '1_0'"),
        ("R: listen", "R: lisen", "line 16: 'lisen' is not one of the actions; did you mean 'listen'"),
        ("R: 2 : 1", "R: 3 : 1", "line 18: '3' .* numbered 0 to 2"),
        ("R: 2 : 1 : * : *", "R: 2", "line 18: the form is"),
        ("R: 2 : 1", "R: 2 : 1 : 1", "line 18: one colon too many"),
        ("R: 2 : 1", "R: 2 :: 1", "line 18: .* missing before a colon"),
        ("T: * uniform", "", "line 18: .* no T entry for action 'open-left' and state 'tiger-left'"),
        ("O: * uniform", "O: * reset", "line 11: .*'reset' for rows of T"),
        ("discount: 0.95", "", "no 'discount:' line"),
        ("discount: 0.95", "discount: 95", "line 2: the discount"),
        ("discount:", "Discount:", "line 2: .*did you mean 'discount'"),
        ("# Two", "Two", "line 1: 'Two' is not in a # comment"),
        ("reward", "profit", "line 3: .*reward or cost"),
        ("hear-right", "hear-left", "line 6: 'hear-left' cannot name"),
        ("hear-left hear-right", "0", "line 6: .*whole number"),
        ("observations: hear-left hear-right", "", "line 8: 'observations:' has not been declared"),
        ("\n\n", "\nstart exclude: 0 1\n", "line 7: .*no state"),
        ("\n\n", "\nstart: 0.5 0.4\n", "line 7: the start probabilities sum to 0.9"),
        ("R: 2", "states: 2 R: 2", "line 18: 'states:' must come before"),
        ("R: 2", "T: 1 reset start: 0 R: 2", "line 18: 'start:' must come before"),
        ("R: 2", "\0", "line 18: this is not UTF-8"),
        (TIGER, "", "line 1: this is not a POMDP"),
    ],
)
def test_errors_give_the_line(old, new, message):
    with pytest.raises(dubio.InputError, match=message):
        parse(TIGER.replace(old, new))


@pytest.mark.parametrize(
    ("sizes", "entry"),
    [
        ((10**12, 2, 2), ""),
        (("9" * 5000, 2, 2), ""),
        ((2, 10**9, 2), ""),
        ((2, 2, 10**9), ""),
        ((10**6, 1000, 2), ""),
        ((20_000, 2, 2), "T: * uniform"),
        ((20_000, 2, 100_000), "O: * : * : * 0.00001"),
    ],
)
def test_sizes_past_the_limits_are_refused_before_they_are_allocated(sizes, entry):
    tracemalloc.start()
    try:
        with pytest.raises(dubio.InputError, match=r"line 2: .*the limit of"):
            parse("discount: 0.9\nstates: {} actions: {} observations: {} ".format(*sizes) + entry)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_wildcards_over_many_states_stay_sparse():
    pomdp = parse(
        "discount: 0.9 states: 100000 actions: 2 observations: 1000 "
        "T: * : * : * 0 T: * identity O: * : * : 7 1 R: * : * : * : * 2 R: 1 : * : 5 : 7 3"
    )
    assert pomdp.rewards.sum() == 400_001


def test_files_that_cannot_be_read_or_written(tmp_path, monkeypatch):
    (path := tmp_path / "t.pomdp").write_text(TIGER.replace("discount: 0.95", ""))
    assert models.POMDP.read(path, discount=0.5).discount == 0.5
    monkeypatch.setattr(parser, "MAX_FILE_BYTES", 100)
    for bad, message in ((path, "t.pomdp: it is larger"), (tmp_path, "cannot read"), (tmp_path / "no", "cannot read")):
        with pytest.raises(dubio.InputError, match=message):
            models.POMDP.read(bad)
    with pytest.raises(dubio.InputError, match="cannot write"):
        models.POMDP.tiger().write(tmp_path / "no" / "t.pomdp")


def test_what_is_written_reads_back(tmp_path):
    tiger, path = models.POMDP.tiger(), tmp_path / "t.pomdp"
    odd = models.POMDP(tiger.transitions, tiger.emissions, tiger.rewards, discount=1, states=["a: b\n", "T"])
    for pomdp in (odd, random_pomdp(0, 1, 1, 1), random_pomdp(1, 5, 3, 4, density=0.5, scale=1e-20), tiger):
        pomdp.write(path)
        check_same(copy := models.POMDP.read(path), pomdp)
        check_close(copy.rewards, pomdp.rewards, atol=0)
    assert (copy.states, copy.actions, copy.observations) == (tiger.states, tiger.actions, tiger.observations)


@QUICK
@given(st.integers(0, 2**32))
def test_random_entries_mean_what_assignments_to_dense_arrays_do(seed):
    rng = np.random.default_rng(seed)
    states, actions, observations = rng.integers(1, 4, 3)
    sizes = {"T": (actions, states, states), "O": (actions, states, observations)}
    dense = {key: np.full(shape, 1 / shape[2]) for key, shape in sizes.items()}
    dense["R"], start = np.zeros((actions, states, states, observations)), distributions(rng, (states,), 0.7)
    lines = [f"discount: 0.5 states: {states} actions: {actions} observations: {observations}"]
    lines += ["start:", *map(str, start), "T: * uniform O: * uniform"]

    def enter(key, indices, values, word=None):
        dense[key][tuple(slice(None) if index == "*" else index for index in indices)] = values
        lines.append(f"{key}: {' : '.join(map(str, indices))} {word or ' '.join(map(str, np.ravel(values)))}")

    for key in rng.choice(["T", "O", "R"], 12):
        shape = dense[key].shape
        count = rng.integers(len(shape) - 2, len(shape) + 1)
        indices = ["*" if rng.random() < 0.4 else rng.integers(size) for size in shape[:count]]
        if key == "R":
            enter(key, indices, rng.integers(-3, 4, shape[count:]))
        elif count == 3:
            enter(key, [*indices[:2], "*"], rng.choice([0, 0.5]))
            for column, value in enumerate(distributions(rng, shape[2:], 0.5)):
                enter(key, [*indices[:2], column], value)
        elif key == "T" and rng.random() < 0.3:
            enter(key, indices, *((np.eye(states), "identity") if count == 1 else (start, "reset")))
        else:
            enter(key, indices, distributions(rng, shape[count:], 0.5))
    rewards = np.einsum("ast,ato,asto->sa", *dense.values())
    expected = models.POMDP(dense["T"].swapaxes(0, 1), dense["O"].swapaxes(0, 1), rewards, discount=0.5, start=start)
    check_same(parse("\n".join(lines)), expected)


PIECES = re.findall(r"[^\s:]+|[\s:]", TIGER)
STRANGERS = [
    "",
    "start:",
    "start include:",
    "start exclude",
    "reset",
    "1e999",
    "1e-999",
    "²",
    "-0",
    "9" * 30,
    "#",
    "\r",
]
EDITS = st.tuples(st.integers(0, len(PIECES) - 1), st.sampled_from(PIECES + STRANGERS) | st.text(max_size=3))


@settings(QUICK, max_examples=500)
@given(st.lists(EDITS, min_size=1, max_size=3), st.integers(0, 4 * len(TIGER)))
def test_a_damaged_file_is_a_pomdp_or_an_error_with_a_line(edits, length):
    text = "".join(dict(edits).get(position, piece) for position, piece in enumerate(PIECES))[:length]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            outcome = parse(text)
        except dubio.InputError as error:
            outcome = str(error)
    if isinstance(outcome, str):
        assert 1 <= int(re.match(r"line (\d+): ", outcome)[1]) <= 1 + text.count("\n") + text.count("\r")
    else:
        check_close(outcome.transitions.sum(2), 1)
        check_close(outcome.emissions.sum(2), 1)
