"""What a user can read from a result, as JSON values, without the archive's own encoding."""

import numpy as np
import xarray as xr

import jaxsmc as smc

_RATE = "bits lower upper stderr converged method num_symbols message approximate settings"
_ATTRIBUTES = {
    smc.Rate: _RATE,
    smc.Bounds: "lower_bound upper_bound",
    smc.RequiredSNR: "snr_db lower upper ebn0_db ebn0_lower ebn0_upper converged message settings",
    smc.Optimized: "source rate start history steps converged message settings",
    smc.OptimizedGrid: "points rate start history converged",
    smc.Achieved: f"{_RATE} auxiliary parameters bitwise memoryless_mi memoryless_gmi num_fitted",
    smc.AWGN: "snr_db",
    smc.WienerPhaseNoise: "sigma_w snr_db",
    smc.ARMAPhaseNoise: "sigma_w snr_db",
    xr.DataArray: "dims values",
}


def get_public_values(value):
    if type(value) in _ATTRIBUTES:
        names = _ATTRIBUTES[type(value)].split()
        attributes = {name: get_public_values(getattr(value, name)) for name in names}
        return attributes | {"type": type(value).__name__}
    if isinstance(value, xr.Dataset):
        variables = {name: get_public_values(value[name]) for name in value.variables}
        return variables | {"attrs": value.attrs}
    if isinstance(value, dict):
        return {name: get_public_values(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(get_public_values, value))
    if isinstance(value, complex):
        return [value.real, value.imag]
    if hasattr(value, "dtype"):
        return get_public_values(np.asarray(value).tolist())
    if hasattr(value, "sample"):
        return get_public_values(getattr(value, "probabilities", None))
    return value
