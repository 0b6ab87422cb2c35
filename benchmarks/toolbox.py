"""Bootstrap, guided and auxiliary filters and the resamplers, here and in each peer.

Figures are nanoseconds per particle-step. Name models or schemes to run only those.
"""

import json
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import TOOLBOX_PEERS, run_peer, timed

import jaxsmc as smc
from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.filters.schemes import SCHEMES, as_shares
from jaxsmc.filters.streams import spare_key

sys.path.append(str(Path(__file__).parent / "peers"))
import toolbox_task as task
from toolbox_jax import repeat

MODELS = {
    "volatility": smc.models.StochasticVolatility(task.PERSISTENCE, task.SIGMA, task.VARIANCE),
    "linear": smc.models.LinearGaussian(task.H, task.W, task.G, task.V),
}
METHODS = {"bootstrap": smc.Bootstrap, "guided": smc.Guided, "auxiliary": smc.Auxiliary}
STEPS = {100: 10_000, 10_000: 500, 1_000_000: 40}
REPEATS = 3
KEY = jax.random.key(0)
DATA = {name: smc.simulate(KEY, model, max(STEPS.values()))[1] for name, model in MODELS.items()}


def cases(names: list[str]) -> list[dict]:
    kinds = [{"model": model, "method": method} for model in MODELS for method in METHODS]
    kinds += [{"scheme": scheme} for scheme in SCHEMES]
    return [
        kind | {"num_particles": size, "num_steps": steps}
        for kind in kinds
        for size, steps in STEPS.items()
        if not names or set(names) & set(kind.values())
    ]


def ours(case: dict) -> float:
    """Seconds, with the vector width that the JAX peers get."""
    jit, size = partial(jax.jit, compiler_options=COMPILER_OPTIONS), case["num_particles"]
    if scheme := SCHEMES.get(case.get("scheme")):

        def resample(key: jax.Array, weights: jax.Array) -> jax.Array:
            peak = weights.max()
            # The filter gives its resampler such a key. The peers have their fastest kind too.
            return scheme(spare_key(key), as_shares(weights / peak, 1 / peak), None)[0]

        run = jit(partial(repeat, resample, n=case["num_steps"]))
        return timed(partial(run, KEY, jnp.asarray(task.fixed_weights(size))), REPEATS)[2]
    method = METHODS[case["method"]](size, resampling=smc.Resampling(threshold=task.ESS_THRESHOLD))
    run = jit(lambda *data: smc.run_filter(*data, method=method).log_likelihood)
    y = DATA[case["model"]][: case["num_steps"]]
    return timed(partial(run, KEY, MODELS[case["model"]], y), REPEATS)[2]


def compare(chosen: list[dict]) -> None:
    """One kind at a time, so that all four libraries meet the machine in the same mood."""
    request = {"cases": json.dumps(chosen), "repeats": REPEATS, **jax.device_get(DATA)}
    theirs = [run_peer(peer, "toolbox", **request) for peer in TOOLBOX_PEERS]
    for case, *results in zip(chosen, *theirs, strict=True):
        seconds = np.array([ours(case), *(result.get("seconds", np.nan) for result in results)])
        times = seconds * 1e9 / (case["num_particles"] * case["num_steps"])
        name = " ".join(map(str, list(case.values())[:-1]))
        columns = "".join(f"{time:10.1f}" for time in times)
        print(f"{name:30}{columns}{np.nanmin(times[1:]) / times[0]:9.1f} x", flush=True)


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    print(" " * 30 + "".join(f"{name!s:>10}" for name in ["jaxsmc", *TOOLBOX_PEERS]))
    everything = cases(sys.argv[1:])
    for start in range(0, len(everything), len(STEPS)):
        compare(everything[start : start + len(STEPS)])
