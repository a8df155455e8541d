import numpy as np
import pytest

from stream_ftrl.config.model import InteractionSettings
from stream_ftrl.model.ftrl import Rates


@pytest.mark.parametrize("l1", [0, 1e-30, 1e-21, 0.01, 0.3, 1, 1.4142, 7, 1e9])
def test_a_squared_length_passes_the_penalty_just_where_its_root_does(l1):
    rates = Rates.of(InteractionSettings(l1=l1))
    squares = np.array([rates.l1_squared, np.nextafter(rates.l1_squared, np.float32(np.inf))])
    assert (np.sqrt(squares) > rates.l1).tolist() == [False, True]
