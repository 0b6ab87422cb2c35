"""Reference rates in bits, computed for this project by a separate float64 program.

Random-walk rows come from a phase grid that doubling does not change, or from quadrature at
sigma_w = 0. ARMA rows (a = 0.4; b = 0.3, 0.2, 0.1) are the midpoint of a particle bracket.
"""

from typing import NamedTuple

TOL = 0.005


def assert_meets(rate, bits, uncertainty=0.0, tol=TOL):
    assert rate.converged
    assert rate.bits - tol <= rate.lower <= rate.bits <= rate.upper <= rate.bits + tol
    assert abs(rate.bits - bits) <= 2 * tol + uncertainty
    # The interval that it states must hold too, when widened to about five standard errors.
    assert (
        abs(rate.bits - bits)
        <= 2.5 * max(rate.upper - rate.bits, rate.bits - rate.lower) + uncertainty
    )


class Row(NamedTuple):
    channel: str
    input: str
    sigma_w: float
    snr_db: float
    bits: float
    stderr: float
    bracket: float = 0

    @property
    def uncertainty(self):
        return 3 * self.stderr + self.bracket / 4 + 5e-6  # the last is the table's rounding


ROWS = [
    Row("wiener", "qpsk", 0, -10, 0.13749, 0.00000),
    Row("wiener", "qpsk", 0, -5, 0.39546, 0.00000),
    Row("wiener", "qpsk", 0, 0, 0.97189, 0.00000),
    Row("wiener", "qpsk", 0, 5, 1.71839, 0.00000),
    Row("wiener", "qpsk", 0, 10, 1.99351, 0.00000),
    Row("wiener", "qpsk", 0, 15, 2.00000, 0.00000),
    Row("wiener", "qpsk", 0, 20, 2.00000, 0.00000),
    Row("wiener", "qpsk", 0, 30, 2.00000, 0.00000),
    Row("wiener", "qpsk", 0.01, -10, 0.13427, 0.00007),
    Row("wiener", "qpsk", 0.01, -5, 0.39012, 0.00010),
    Row("wiener", "qpsk", 0.01, 0, 0.96466, 0.00011),
    Row("wiener", "qpsk", 0.01, 5, 1.71335, 0.00011),
    Row("wiener", "qpsk", 0.01, 10, 1.99307, 0.00004),
    Row("wiener", "qpsk", 0.01, 15, 2.00000, 0.00000),
    Row("wiener", "qpsk", 0.01, 20, 2.00000, 0.00000),
    Row("wiener", "qpsk", 0.01, 30, 2.00000, 0.00000),
    Row("wiener", "qpsk", 0.1, -10, 0.10619, 0.00012),
    Row("wiener", "qpsk", 0.1, -5, 0.33932, 0.00016),
    Row("wiener", "qpsk", 0.1, 0, 0.88004, 0.00022),
    Row("wiener", "qpsk", 0.1, 5, 1.64063, 0.00025),
    Row("wiener", "qpsk", 0.1, 10, 1.98457, 0.00009),
    Row("wiener", "qpsk", 0.1, 15, 1.99997, 0.00001),
    Row("wiener", "qpsk", 0.1, 20, 2.00000, 0.00000),
    Row("wiener", "qpsk", 0.1, 30, 2.00000, 0.00000),
    Row("wiener", "qpsk", 0.5, -10, 0.02848, 0.00014),
    Row("wiener", "qpsk", 0.5, -5, 0.14968, 0.00025),
    Row("wiener", "qpsk", 0.5, 0, 0.50525, 0.00036),
    Row("wiener", "qpsk", 0.5, 5, 1.02392, 0.00043),
    Row("wiener", "qpsk", 0.5, 10, 1.36298, 0.00037),
    Row("wiener", "qpsk", 0.5, 15, 1.50362, 0.00026),
    Row("wiener", "qpsk", 0.5, 20, 1.55365, 0.00019),
    Row("wiener", "qpsk", 0.5, 30, 1.57526, 0.00014),
    Row("wiener", "qpsk", 1, -10, 0.00653, 0.00007),
    Row("wiener", "qpsk", 1, -5, 0.04256, 0.00018),
    Row("wiener", "qpsk", 1, 0, 0.18164, 0.00031),
    Row("wiener", "qpsk", 1, 5, 0.41217, 0.00034),
    Row("wiener", "qpsk", 1, 10, 0.54497, 0.00025),
    Row("wiener", "qpsk", 1, 15, 0.59038, 0.00016),
    Row("wiener", "qpsk", 1, 20, 0.60455, 0.00011),
    Row("wiener", "qpsk", 1, 30, 0.61070, 0.00009),
    Row("wiener", "64qam", 0.05, 20, 5.63014, 0.00063),
    Row("wiener", "16qam", 0.1, 15, 3.81943, 0.00036),
    Row("arma", "qpsk", 0.5, 0, 0.89974, 0.00051, 0.00178),
    Row("arma", "qpsk", 0.5, 10, 1.96562, 0.00037, 0.00574),
    Row("arma", "qpsk", 0.5, 20, 2.00016, 0.00020, 0.02655),
    Row("arma", "qpsk", 1, 0, 0.74965, 0.00082, 0.00554),
    Row("arma", "qpsk", 1, 10, 1.78204, 0.00083, 0.01114),
    Row("arma", "qpsk", 1, 20, 1.97480, 0.00048, 0.05175),
]
