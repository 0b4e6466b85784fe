"""A run folder of format 1 must go on for ever. Never write it again."""

import shutil
from pathlib import Path

import pytest

import dubio
from dubio.experiments.config.parsing import read_config
from dubio.experiments.execution.runner import run_experiment

FOLDER = Path(__file__).parent / "run-folder-1"


def test_its_own_config_finds_every_trial_done_though_settings_have_been_added_since(tmp_path, capsys):
    shutil.copytree(FOLDER, out := tmp_path / "run")
    assert run_experiment(read_config(str(out / "config.toml")), out, 1).results == (FOLDER / "results.csv").read_text()
    assert "0 trials to run" in capsys.readouterr().err
    assert len([dubio.load(path) for path in out.glob("trials/*/*/*/*.dubio")]) == 6


def test_an_added_setting_away_from_its_default_is_a_change(tmp_path):
    shutil.copytree(FOLDER, out := tmp_path / "run")
    text = (out / "config.toml").read_text().replace('"gaussian_process"', '"gaussian_process"\nhyperpriors = false', 1)
    (tmp_path / "other.toml").write_text(text)
    with pytest.raises(dubio.InputError, match=r"change to arm\.model\.hyperpriors"):
        run_experiment(read_config(str(tmp_path / "other.toml")), out, 1)


def test_a_folder_with_a_users_code_table_and_grids_is_all_done_and_its_policies_plan_as_they_did(tmp_path, capsys):
    shutil.copytree(kept := FOLDER.with_name("run-folder-1-own"), out := tmp_path / "run")
    assert run_experiment(read_config(str(out / "config.toml")), out).results == (kept / "results.csv").read_text()
    assert "0 trials to run, 5 already done" in capsys.readouterr().err
    policies = [dubio.load(path) for path in sorted(out.glob("trials/cartpole/*/*/policy.dubio"))]
    values = [policy.value([0, 0, angle, 0]) for policy in policies for angle in (-0.15, 0.15)]
    assert values == pytest.approx([41.53491522, 7.08315763, 5.81717132, 21.48793621], rel=1e-6)
