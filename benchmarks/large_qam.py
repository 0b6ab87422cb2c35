"""256-QAM and 1024-QAM under phase noise, to the default tolerance: first call, and warm."""

from functools import partial

import jax
from harness import timed

import jaxsmc as smc
from jaxsmc.paper import figure_4_channel


def cases(size: int, sigma_w: float, snr_db: float) -> dict[str, tuple]:
    source, walk = smc.qam(size), smc.WienerPhaseNoise(sigma_w, snr_db)
    return {
        "random walk": (source, walk, {}),
        "random walk, shaped": (smc.maxwell_boltzmann(source, 1), walk, {}),
        "bit-wise, pilots": (smc.with_pilots(source, 32), walk, {"receiver": "bit"}),
        "bit-wise, sector known": (source, walk, {"receiver": "bit", "sector_known": True}),
        "ARMA": (source, figure_4_channel(2.5 * sigma_w, snr_db), {}),
    }


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for point in ((256, 0.02, 25), (1024, 0.01, 30)):
        print("{}-QAM, sigma_w = {}, {} dB".format(*point))
        for name, (*link, options) in cases(*point).items():
            run = partial(smc.information_rate, jax.random.key(0), *link, progress=False, **options)
            rate, compiling, warm = timed(run, repeats=1)
            print(
                f"  {name:24}{compiling + warm:6.1f} s{warm:6.1f} s   {rate}  {rate.method}",
                flush=True,
            )
