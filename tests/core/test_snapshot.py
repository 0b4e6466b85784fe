import torch

from dubio.core.snapshot import Snapshot


def test_one_element_with_a_stride_of_zero_is_compared_by_its_value():
    first, same, other = (Snapshot(torch.tensor(value).expand(1)) for value in (1.0, 1.0, 2.0))
    assert first.equals(same)
    assert not first.equals(other)
