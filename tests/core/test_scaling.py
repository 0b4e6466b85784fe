import numpy as np
import pytest
import torch

from dubio.core.scaling import TamedUnits, Units, far_values


def ordinary_columns(rows):
    rng = np.random.default_rng(0)
    rare = np.arange(rows) % 40 == 0
    columns = [
        rng.normal(size=rows),
        rng.uniform(size=rows) + 1e6,
        rng.exponential(size=rows).clip(max=9),
        rng.lognormal(0, 0.7, size=rows).clip(max=9),  # skewed, but with no far value on any seed
        rare,
        rare * rng.uniform(1, 10, rows),
        np.where(rare, 1.0, rng.choice([0.3, 0.1 + 0.2], rows)),
        np.arange(rows) % 2 * 1e4 + rng.normal(size=rows),
        np.full(rows, 7.0),
        np.zeros(rows),
    ]
    return torch.tensor(np.column_stack(columns))


@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("rows", [1, 3, 200, 2000])
def test_robust_units_are_the_plain_ones_where_no_row_is_far(rows, centre):
    values = ordinary_columns(rows)
    robust, plain = Units.robust(values, centre=centre), Units.of(values, centre=centre)
    assert torch.equal(robust.shift, plain.shift)
    assert torch.equal(robust.scale, plain.scale)


@pytest.mark.parametrize("centre", [True, False])
@pytest.mark.parametrize("far", [[1e10], [-1e300, 1e300], [1e9, 1e12, 1e15, -1e9, 1e9]])
def test_far_rows_leave_the_units_of_the_rest(far, centre):
    bulk = ordinary_columns(2000)[:, :8]
    values = torch.cat([bulk.new_tensor(far)[:, None].expand(-1, 8), bulk])
    robust, plain = Units.robust(values, centre=centre), Units.of(bulk, centre=centre)
    torch.testing.assert_close((robust.shift, robust.scale), (plain.shift, plain.scale))
    assert far_values(values, centre=centre)[: len(far)].all()


@pytest.mark.parametrize(("shift", "scale"), [(5.0, 1e-3), (-1e4, -30.0), (0.0, 1e200)])
def test_robust_units_follow_a_change_of_units(shift, scale):
    values = torch.tensor(np.random.default_rng(0).lognormal(0, [0.5, 2, 4], (300, 3)))
    before, after = Units.robust(values), Units.robust(shift + scale * values)
    torch.testing.assert_close((after.shift - shift) / scale, before.shift)
    torch.testing.assert_close(after.scale / abs(scale), before.scale)


def test_tamed_units_keep_the_bulk_straight_and_far_values_in_order_and_near():
    bulk = ordinary_columns(200)[:, :2]
    far = torch.tensor([[1e3, 1e6], [1e9, 1e6], [-1e30, 1e6]], dtype=torch.float64)
    assert TamedUnits.of_far(bulk) is None
    units = TamedUnits.of_far(values := torch.cat([bulk, far]))
    torch.testing.assert_close(units.to_model(bulk), Units.robust(values).to_model(bulk))
    tamed, reach = units.to_model(far)[:, 0], units.to_model(bulk)[:, 0].abs().max()
    assert reach < tamed[0] < tamed[1] < -tamed[2] < reach + 0.5
    torch.testing.assert_close(units.to_user(units.to_model(values)), values)
