"""Every optimizer of optax in `optimize_input` and `fit`. Fails if one misses the optimum.

Run from the repository's root: python -m benchmarks.optimizers [NAME ...]
"""

import sys
import warnings
from typing import Any

import jax
import numpy as np
import optax
from optax import contrib

import jaxsmc as smc
from tests.oracles import awgn_rate

LEVELS = smc.Constellation(np.linspace(-1, 1, 8), normalize=False)
SNR_DB = 10 - 10 * np.log10(2)
CAPACITY = 1.3161  # Chimmalgi, Schmalen and Aref
MAX_RATE_GAP = 0.003  # bits
MAX_LIKELIHOOD_GAP = 0.1  # nats

ADAM_LIKE = """acprop adabelief adam adamax adamaxw adamw adan ademamix adopt amsgrad galore madgrad
    muon nadam nadamw novograd optimistic_adam_v2 radam rmsprop schedule_free_adamw sophia yogi"""
SIGN_BASED = "adafactor fromage lamb lion rprop sign_sgd signum simplified_ademamix"
TUNING_FREE = "cocob dadapt_adamw dog dowg lbfgs momo momo_adam polyak_sgd prodigy"
LEARNING_RATES = {
    **dict.fromkeys(ADAM_LIKE.split(), (0.05,)),
    **dict.fromkeys(SIGN_BASED.split(), (0.01,)),
    **dict.fromkeys(TUNING_FREE.split(), ()),
    **dict.fromkeys(["adagrad", "sm3"], (0.5,)),
    "adadelta": (5.0,),
    "lars": (2.0,),
}


def build_optimizers(sgd_rate: float) -> dict[str, Any]:
    """`sgd_rate` is for those whose steps are proportional to the gradient."""
    adam, sgd = optax.adam(0.05), optax.sgd(sgd_rate)
    optimizers = {
        name: getattr(optax if hasattr(optax, name) else contrib, name)(*arguments)
        for name, arguments in LEARNING_RATES.items()
    }
    perturbation = optax.chain(contrib.normalize(), optax.sgd(0.01))
    return optimizers | {
        "sgd": sgd,
        "noisy_sgd": optax.noisy_sgd(sgd_rate, eta=1e-4, key=0),
        "optimistic_gradient_descent": optax.optimistic_gradient_descent(sgd_rate / 2),
        "schedule_free_sgd": contrib.schedule_free_sgd(sgd_rate),
        "dpsgd": contrib.dpsgd(sgd_rate, 1 / sgd_rate, 0.001, key=0),
        "backtracking": optax.chain(sgd, optax.scale_by_backtracking_linesearch(15)),
        "reduce_on_plateau": optax.chain(adam, contrib.reduce_on_plateau(accumulation_size=5)),
        "mechanize": contrib.mechanize(optax.adam(1.0)),
        "sam": contrib.sam(adam, perturbation),
        "sam_opaque": contrib.sam(adam, perturbation, opaque_mode=True),
        "lookahead": optax.lookahead(adam, 5, 0.5),
        "MultiSteps": optax.MultiSteps(adam, 3),
        "apply_if_finite": optax.apply_if_finite(adam, 3),
        "split_real_and_imaginary": contrib.split_real_and_imaginary(adam),
    }


def main(names: list[str]) -> bool:
    key, model = jax.random.key(0), smc.WienerPhaseNoise(0.5, 5)
    x = smc.psk(4).sample(jax.random.key(1), 100)
    y = smc.simulate(key, smc.WienerPhaseNoise(0.3, 10), inputs=x)[1]

    def fit_model(optimizer: Any) -> smc.Fitted:
        options = {"inputs": x, "method": smc.Grid(32), "optimizer": optimizer, "progress": False}
        return smc.fit(key, model, y, ["sigma_w", "snr_db"], **options)

    maximum, all_met = fit_model(None).log_likelihood, True
    for_shaping, for_fitting = build_optimizers(3.0), build_optimizers(0.01)
    for name in names or for_shaping:
        options = {"over": "probabilities", "optimizer": for_shaping[name], "progress": False}
        shaped = smc.optimize_input(key, LEVELS, smc.AWGN(SNR_DB), **options)
        rate = awgn_rate(LEVELS.points, np.asarray(shaped.source.probabilities), SNR_DB)
        fitted = fit_model(for_fitting[name])
        gaps = CAPACITY - rate, maximum - fitted.log_likelihood
        is_met = gaps[0] < MAX_RATE_GAP and gaps[1] < MAX_LIKELIHOOD_GAP
        is_met &= shaped.converged and fitted.converged
        all_met &= is_met
        print(
            f"{name:28} shaping {gaps[0]:7.4f} bit short in {shaped.steps[-1]:5} steps, "
            f"fit {gaps[1]:6.3f} nats short in {len(fitted.history):4} rounds  "
            f"{'met' if is_met else 'MISSED'}",
            flush=True,
        )
    return all_met


if __name__ == "__main__":
    warnings.simplefilter("ignore", smc.AccuracyWarning)
    sys.exit(0 if main(sys.argv[1:]) else 1)
