import io
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest

from dubio import agents
from dubio.experiments import cli
from dubio.experiments.problems.spaces import as_toml, read_space

SPACE = """
[factors]
temp = { low = 20, high = 100, step = 5 }
rate = { low = 0.3, high = 5, log = true }
cycles = { kind = "integer", low = 1, high = 4 }
solvent = ["water", "=ethanol"]
"""
FACTORS = ["temp", "rate", "cycles", "solvent"]


def measured():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"temp": rng.integers(4, 21, 25) * 5, "rate": rng.uniform(0.3, 5, 25).round(2)})
    table = table.assign(cycles=rng.integers(1, 5, 25), solvent=rng.choice(["water", "=ethanol"], 25))
    outcome = 80 - (table.temp - 70) ** 2 / 50 + 9 * (table.solvent == "water") + rng.normal(size=25)
    return table.assign(**{"yield": outcome.round(1), "waste": table.temp / 10 + table.rate})


@pytest.fixture
def suggest(tmp_path, monkeypatch, capsys):
    """Writes the files that it is given, and returns the table, the notes and the exit code."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "space.toml").write_text(SPACE)

    def run(arguments, **files):
        for name, contents in files.items():
            (tmp_path / f"{name}.csv").write_text(
                contents if isinstance(contents, str) else contents.to_csv(index=False)
            )
        monkeypatch.setattr(sys, "argv", ["dubio", "suggest", "runs.csv", *arguments.split()])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        out, notes = capsys.readouterr()
        return pd.read_csv(io.StringIO(out)) if out else None, notes, stopped.value.code

    return run


def test_it_gives_the_optimizers_suggestions_and_leaves_the_table_alone(suggest, tmp_path):
    table, notes, code = suggest("--maximize yield --space space.toml -n 2 --seed 3", runs=(runs := measured()))
    optimizer = agents.Optimizer(read_space(tmp_path / "space.toml"), maximize="yield", seed=3)
    optimizer.tell(runs)
    pd.testing.assert_frame_equal(table, optimizer.ask(2), check_dtype=False, atol=0.01)
    assert (code, table.solvent[0]) == (0, "water")
    assert abs(table.temp[0] - 70) <= 5
    assert f"best observed: yield = {runs['yield'].max()} in row {runs['yield'].idxmax() + 2}" in notes
    assert "best predicted" in notes
    assert (tmp_path / "runs.csv").read_text() == runs.to_csv(index=False)


def test_a_drafted_space_is_shown_in_a_form_that_reads_back(suggest, tmp_path):
    runs = measured().assign(run=range(1, 26), day="01/02/2024", notes=["odd"] + [None] * 24, yield_mean=1, bar=2)
    table, notes, _ = suggest("--maximize yield --ignore waste", runs=runs)
    assert list(table)[:6] == [*FACTORS, "bar", "yield_mean"]
    assert all(f"the column '{name}'" in notes for name in ("run", "day", "notes"))
    (tmp_path / "draft.toml").write_text(notes[notes.index("[factors]") :].split("dubio:")[0])
    assert read_space(tmp_path / "draft.toml").factors["temp"] == agents.Integer(runs.temp.min(), runs.temp.max())
    assert suggest("--maximize yield --space draft.toml")[0].equals(table)


def test_shares_that_always_add_up_are_drafted_as_a_mixture(suggest):
    shares = np.random.default_rng(0).multinomial(20, [0.3, 0.3, 0.4], 9) * 5
    table, notes, _ = suggest("--minimize y -n 2", runs=pd.DataFrame(shares, columns=[*"abc"]).assign(y=shares[:, 0]))
    assert "[[mixture]]" in notes
    assert (table.a + table.b + table.c == 100).all()


def test_a_space_file_survives_odd_names(tmp_path):
    factors = {
        'a "b".c': agents.Real(0, 1, step=0.1),
        "µ": agents.Integer(1, 9, log=True),
        "k": agents.Category([1, 2]),
    }
    rules = [agents.LinearConstraint({'a "b".c': 2, "µ": 1}, at_most=5)]
    (tmp_path / "space.toml").write_text(text := as_toml(agents.Space(factors, constraints=rules)), encoding="utf-8")
    space = read_space(tmp_path / "space.toml")
    assert (space.factors, list(space.constraints)) == (factors, rules)
    assert tomllib.loads(text)["linear"][0]["at_most"] == 5


POOL = "name,x,yield\n" + "".join(f"item {x},{x / 2},\n" for x in range(2, 10))
RUNS = "x,yield,Status\n1,5,\n1.5,6,done\n2,,pending\n2.5,0,Failed\n3,,\n3.5,,cancelled\n4,failed,\n9,1,\n"


@pytest.mark.parametrize(("option", "counts"), [("", "2 failed, 2 pending"), ("--blank-outcome failed", "3 failed, 1")])
def test_pending_failed_and_blank_runs_are_not_repeated_but_cancelled_ones_are(suggest, option, counts):
    table, notes, _ = suggest(f"--maximize yield --pool pool.csv -n 4 {option}", runs=RUNS, pool=POOL)
    assert sorted(zip(table.name, table.x, strict=True)) == [("item 7", 3.5), ("item 9", 4.5)]
    assert f"3 results, {counts}" in notes
    assert "a blank outcome counts as" in notes
    assert "only 2 untried settings left" in notes


def test_a_label_that_the_pool_spells_differently_is_pointed_out(suggest):
    notes = suggest("--maximize y --pool pool.csv", runs="x,s,y\n1,Water,2\n", pool="x,s\n1,water\n2,water\n")[1]
    assert "row 2, column 's': 'Water' is not in the pool, and counts as different from its 'water'" in notes


def test_a_header_alone_starts_a_campaign_whose_suggestions_can_be_pasted_back(suggest):
    first, notes, _ = suggest("--maximize y --space space.toml -n 4 --report r.html", runs=",".join([*FACTORS, "y"]))
    assert "fill the space" in notes
    assert "'=ethanol" in set(first.solvent)
    second = suggest("--maximize y --space space.toml -n 4", runs=first.assign(y=np.nan))[0]
    assert len(pd.concat([first, second])[FACTORS].drop_duplicates()) == 8


def test_several_objectives_and_a_limit_make_a_report_that_keeps_text_as_text(suggest, tmp_path):
    runs = measured().rename(columns={"waste": "<b>$w$"})
    arguments = "--maximize yield --minimize <b>$w$ --limit yield>=60 --space space.toml --report r.html"
    table, notes, _ = suggest(arguments, runs=runs)
    assert table.p_feasible[0] > 0.3
    assert "the Pareto front has" in notes
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.count("<img") == 10
    assert "<b>" not in page


HEAD = "temp,rate,cycles,solvent,y,status\n"


@pytest.mark.parametrize(
    ("arguments", "runs", "message"),
    [
        ("", HEAD, "name the outcome"),
        ("--maximize yy", HEAD, "no column 'yy'; did you mean 'y'"),
        ("--maximize y", HEAD, "too few runs to draft"),
        ("--maximize y --space space.toml --pool runs.csv", HEAD, "not both"),
        ("--maximize y --report ./runs.csv", HEAD, "would overwrite"),
        ("--maximize y --limit 1<y<2", HEAD, "each bound on its own"),
        ("--maximize y --space space.toml", HEAD + "20,1,1,Water,3,", "row 2, column 'solvent': 'Water' is not in"),
        ("--maximize y --space space.toml", HEAD + "20,1,1.5,water,3,", "row 2, column 'cycles': 1.5 is not a whole"),
        ("--maximize y --space space.toml", HEAD + ",1,1,water,3,", "row 2, column 'temp' is blank"),
        ("--maximize y --space space.toml", HEAD + "20,1,1,water,inf,", "row 2, column 'y': the value is infinite"),
        ("--maximize y --space space.toml", HEAD + "20,1,1,water,3,pending", "marked pending"),
        ("--maximize y --space space.toml", HEAD + "20,1,1,water,3,fialed", "did you mean 'failed'"),
        ("--maximize temp --space space.toml", HEAD, "both a factor and an outcome"),
        ("--maximize y --pool runs.csv", "x,y\n1.5,1\n2,2", "exhausted"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_place(suggest, arguments, runs, message):
    table, notes, code = suggest(arguments, runs=runs)
    assert (table, code) == (None, 2)
    assert message in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temp = { low = 1, high = 2 }", r"needs a line \[factors\]"),
        ("[factors]\ntemp = [20, 100]", "ambiguous"),
        ("[factors]\ntemp = { low = 1, hihg = 2 }", "did you mean 'high'"),
        (SPACE + "[mixture]\nfactors = []", "double brackets"),
        ("[factors\n", "not valid TOML"),
    ],
)
def test_a_bad_space_file_says_how_to_write_it(tmp_path, text, message):
    (tmp_path / "space.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_space(tmp_path / "space.toml")


def test_only_an_objectives_cell_gives_a_status_and_its_failure_outranks_the_status_column(suggest):
    runs = "x,y,imp,status\n1,1,0,\n2,failed,1,running\n3,2,1,\n4,3,1.5,\n7,9,skipped,\n"
    notes = suggest("--maximize y --limit imp<=2", runs=runs)[1]
    assert "1 failed" in notes
    assert "cancelled" not in notes


def test_an_earlier_run_outside_the_pool_is_never_on_offer(suggest):
    files = {"runs": "x,y\n1,1.1\n2,2\n3,2.9\n4,4\n9,9.2\n", "pool": "x\n1\n2\n3\n4\n5\n6\n"}
    assert suggest("--maximize y --pool pool.csv --repeats -n 6", **files)[0].x.max() == 6


def test_noise_and_a_wild_result_are_pointed_out_and_cross_validation_is_shown(suggest):
    runs = measured()[:16].assign(**{"yield": np.tile([51.0, 49, 50.3, 49.6], 4)})
    runs.loc[3, "yield"] = -999
    table, notes, _ = suggest("--maximize yield --space space.toml --cross-validate --gain 2", runs=runs)
    assert notes.count("there is no signal yet in yield") == 1
    assert "yield in row 5 is so far from the other results" in notes
    inside = table["yield"].between(table.yield_lower, table.yield_upper).sum()
    assert f"{inside} of 16 results are within their 90% intervals" in notes


LABORATORY = """
shared = ["temp"]

[factors]
temp = { low = 20, high = 100, step = 20 }
a = { low = 0, high = 1, step = 0.5 }
b = { low = 0, high = 1, step = 0.5 }
ligand = { descriptors = "ligands.csv" }

[[cardinality]]
factors = ["a", "b"]
at_most = 1

[match]
ph = 7

[bounds]
ph = [0, 14]

[cost]
base = 1
prices = { temp = 0.1, ligand = { p = 1, q = 2, r = 9 } }
"""
LIGANDS = "name,note,angle\np,x,100\nq,y,120\nr,z,170\n"


def test_a_space_file_says_all_that_python_can(suggest, tmp_path):
    (tmp_path / "space.toml").write_text(LABORATORY)
    factors = {"temp": agents.Real(20, 100, step=20)} | dict.fromkeys("ab", agents.Real(0, 1, step=0.5))
    factors["ligand"] = agents.Category([*"pqr"], descriptors=[[100], [120], [170]])
    space = agents.Space(factors, constraints=[agents.Cardinality(["a", "b"], at_most=1)])
    cost = agents.Cost(base=1, prices={"temp": 0.1, "ligand": {"p": 1, "q": 2, "r": 9}})
    optimizer = agents.Optimizer(space, match={"ph": 7}, bounds={"ph": (0, 14)}, cost=cost)
    every = space._table(space._listed).assign(ph=lambda t: 3 + t.temp / 20 + t.a).sample(frac=1, random_state=0)
    optimizer.tell(every[:20], campaign="old")
    optimizer.tell(runs := every[20:25].assign(ph=lambda t: t.ph + 0.7))
    table, notes, _ = suggest("--space space.toml --earlier old.csv -n 2", runs=runs, old=every[:20], ligands=LIGANDS)
    pd.testing.assert_frame_equal(table, optimizer.ask(2, shared=["temp"]), check_dtype=False, atol=0.01)
    assert "the effects on ph in old.csv carry over" in notes


def test_a_pool_takes_descriptors_costs_and_bounds_as_options(suggest):
    pool = pd.DataFrame({"ligand": [*"pqr"] * 5, "x": np.repeat(range(5), 3), "price": [1e4] * 13 + [1, 1e4]})
    files = {"runs": pool[:10].drop(columns="price").assign(y=[1, 4, 2, 8, 5, 7, 3, 6, 2, 4]), "ligands": LIGANDS}
    options = "--maximize y --pool pool.csv --descriptors ligand=ligands.csv --cost price --bounds y=0:8.5"
    table = suggest(options, pool=pool, **files)[0]
    assert (table.price[0], table.y_upper[0]) == (1, 8.5)
    assert "row 5, column 'y' is far outside its bounds" in suggest(options.replace("8.5", "5"))[1]
    assert "no row for r" in suggest(options, ligands=LIGANDS[:-8])[1]


def test_slips_of_the_pen_are_named_by_their_rows_in_the_file(suggest):
    table = pd.DataFrame({"temp": np.linspace(20, 90, 15), "time": np.arange(15) * 7 % 15}).assign(y=lambda t: t.temp)
    table.loc[3, "temp"], table.loc[5, "y"] = 750, 450
    notes = suggest("--maximize y", runs=table)[1]
    assert "temp in row 5 is far from its other values" in notes
    assert "y in row 7 is far better than all the others" in notes
    assert notes.count("far better") == 1


def test_the_factor_by_which_effects_carry_over_includes_a_change_of_units(suggest):
    every = pd.DataFrame({"x": np.arange(30) * 7 % 30}).assign(y=lambda t: 50 + 40 * np.sin(t.x / 4))
    notes = suggest("--minimize y --earlier old.csv", runs=every[:8], old=every.assign(y=every.y / 100))[1]
    assert float(notes.split("by a factor of about ")[1].split()[0]) == pytest.approx(100, rel=0.15)


def test_a_designs_own_order_is_no_factor_and_a_limit_of_detection_is_named(suggest):
    table = pd.DataFrame({"StdOrder": [3, 1, 4, 2], "x": [1, 2, 3, 5], "y": [1, 3, 2, 5]})
    assert "StdOrder" not in suggest("--maximize y", runs=table)[0]
    assert "a limit of detection" in suggest("--maximize y", runs=table.assign(y=["<0.5", 3, 2, 5]))[1]


@pytest.mark.parametrize("spare", ["", "abcd"])
def test_suggestions_that_were_appended_with_their_header_are_refused_as_such(suggest, spare):
    runs = measured().drop(columns="waste").assign(**dict.fromkeys(spare, ""))
    table, _, _ = suggest("--maximize yield --space space.toml -n 2", runs=runs)
    joined = runs.to_csv(index=False) + table.to_csv(index=False)
    _, notes, code = suggest("--maximize yield --space space.toml", runs=joined)
    assert code == 2
    assert "row 27 is a second header" in notes


def test_predictions_that_were_pasted_among_the_results_get_a_warning(suggest):
    runs = measured().drop(columns="waste").assign(operator="Kim", notes="", batch="")
    table, notes, _ = suggest("--maximize yield --space space.toml -n 2", runs=runs)
    assert "pasted" not in notes
    by_position = runs.to_csv(index=False) + table.to_csv(index=False, header=False)
    assert (
        "rows 27, 28 may be a pasted prediction" in suggest("--maximize yield --space space.toml", runs=by_position)[1]
    )
    by_name = pd.concat([runs, table.assign(**{"yield": table.yield_mean})])
    with_ranges = runs.iloc[:, :5].assign(least=runs["yield"] - 1, most=runs["yield"] + 1, purity=0.9)
    for fine in (by_name, by_name[[*runs.columns[:5], *table.columns[5:]]], with_ranges):
        assert "pasted" not in suggest("--maximize yield --space space.toml", runs=fine)[1]
