"""CSV files and plots."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxsmc as smc

pytestmark = pytest.mark.quick
LABELS = ["=1+1", r"$\broken{$, with a comma"]


@pytest.fixture
def table(key):
    sources = dict(zip(LABELS, [smc.psk(2), smc.psk(4)], strict=True))
    return smc.sweep(key, lambda name: name, smc.AWGN, {"name": sources, "snr_db": [5, -5, 0]})


def test_csv_has_the_axes_then_the_results_and_text_stays_text(table, tmp_path):
    smc.save_csv(table, tmp_path / "rates.csv")
    frame = pd.read_csv(tmp_path / "rates.csv")
    assert list(frame) == ["name", "snr_db", "bits", "lower", "upper", "stderr", "converged"]
    assert frame.name.unique().tolist() == ["'=1+1", LABELS[1]]
    assert frame.snr_db.tolist() == [5, -5, 0] * 2
    np.testing.assert_allclose(frame.bits, table.bits.values.ravel(), rtol=1e-8)


@pytest.mark.parametrize("mode", [0o600, 0o664], ids=oct)
def test_replaced_file_keeps_its_mode(table, tmp_path, mode):
    (path := tmp_path / "rates.csv").touch()
    path.chmod(mode)
    smc.save_csv(table, path)
    assert path.stat().st_mode & 0o777 == mode and path.stat().st_size > 0


def test_plot_has_a_curve_and_a_band_for_each_label(table):
    ax = smc.plot_rates(table, coherent=smc.psk(4), ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO())
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert texts == [f"name = {label}" for label in LABELS] + ["coherent"]
    assert ax.lines[0].get_xdata().tolist() == [-5, 0, 5]
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (table.lower[0].min(), table.upper[0].max())
    smc.plot_rates(table, x="name").figure.savefig(io.BytesIO())
