"""What the tests run in processes of their own: `python -m tests.scale.programs NAME ...`."""

import sys

import jax

import jaxsmc as smc
from jaxsmc import devices
from jaxsmc.rates.adaptive import programs

AXES = {"sigma_w": [0.5, 1], "snr_db": [0, 10]}


def sweep(seed=0, **options):
    return smc.sweep(jax.random.key(seed), smc.psk(4), smc.WienerPhaseNoise, AXES, **options)


def shape(**options):
    def z_channel(flip):
        return smc.FiniteStateChannel([[[[1, 0]], [[flip, 1 - flip]]]])

    key, axes = jax.random.key(0), {"flip": [0.5, 0.2, 0.8]}
    return smc.optimize_input(key, smc.symbols(2), z_channel, axes, **options)


def three_devices(folder):
    jax.config.update("jax_num_cpu_devices", 3)
    used, score = set(), programs.run_forward_chunk

    def noting(*arguments):
        result = score(*arguments)
        used.update(device.id for device in result[1].devices())
        return result

    programs.run_forward_chunk = noting
    smc.save(sweep(), f"{folder}/all.npz")
    assert used == {0, 1, 2}, used
    used.clear()
    tied = jax.device_put(jax.random.key(0), jax.devices()[0])
    rate = smc.information_rate(tied, smc.psk(4), smc.WienerPhaseNoise(0.5, 10), device="cpu:2")
    smc.save(rate, f"{folder}/last.npz")
    assert used == {2}, used
    smc.save(shape(), f"{folder}/shaped.npz")


def as_an_accelerator(folder):
    """The code that a GPU gets, on two CPU devices and with smaller batches."""
    jax.config.update("jax_num_cpu_devices", 2)
    devices._platform = lambda: "gpu"
    programs.ACCELERATOR_BATCH_WORK = 2**13
    smc.save(sweep(), f"{folder}/all.npz")
    channel = smc.ARMAPhaseNoise([0.4], [0.3, 0.2, 0.1], 1, 0)
    smc.save(smc.information_rate(jax.random.key(0), smc.psk(4), channel), f"{folder}/arma.npz")
    smc.save(shape(), f"{folder}/shaped.npz")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
