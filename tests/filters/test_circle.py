import jax
import numpy as np
import pytest

from jaxsmc.filters.circle import compute_cos_sin


@pytest.mark.parametrize(("limit", "tolerance"), [(np.pi, 5e-7), (100, 1e-5)])
@pytest.mark.quick
def test_cos_sin_and_their_derivatives_match_numpy(limit, tolerance):
    """Beyond pi, the tolerance is about the spacing of float32 angles."""
    angles = np.linspace(-limit, limit, 100_001, dtype=np.float32)
    cos, sin = np.cos(angles.astype(float)), np.sin(angles.astype(float))
    values, derivatives = jax.jvp(compute_cos_sin, (angles,), (np.ones_like(angles),))
    np.testing.assert_allclose([*values, *derivatives], [cos, sin, -sin, cos], 0, tolerance)


def test_cos_sin_keep_float64_precision():
    with jax.enable_x64():
        np.testing.assert_allclose(compute_cos_sin(np.float64(3)), [np.cos(3), np.sin(3)], 1e-14)
