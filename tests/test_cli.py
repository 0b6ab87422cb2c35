import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import jaxsmc as smc
from jaxsmc import cli

RESULTS = ["bits", "lower", "upper", "stderr", "converged"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return cli.run(line.split())


@pytest.mark.quick
def test_rate_writes_a_table_and_a_plot(capsys):
    assert (
        run("rate wiener --input qpsk --sigma-w 0.5,1 --snr-db -10:10:10 --out r.csv --plot r.png")
        == 0
    )
    frame = pd.read_csv("r.csv")
    assert list(frame) == ["sigma_w", "snr_db", *RESULTS]
    expected = [0.02848, 0.50525, 1.36298, 0.00653, 0.18164, 0.54497]
    np.testing.assert_allclose(frame.bits, expected, atol=0.011)
    assert f"{frame.bits[2]:.5f}" in capsys.readouterr().out
    assert imread("r.png").std() > 0


@pytest.mark.long
def test_other_channels_and_inputs():
    assert run("rate awgn --input BPSK,qam-4,gaussian --snr-db 0 --out a.csv --plot a.svg") == 0
    frame = pd.read_csv("a.csv")
    assert frame.input.tolist() == ["BPSK", "qam-4", "gaussian"]
    np.testing.assert_allclose(frame.bits[1:], [0.97189, 1], atol=1e-5)
    assert run("rate wiener --linewidth 39.789e6 --symbol-rate 1e9 --snr-db 10 --out w.csv") == 0
    assert pd.read_csv("w.csv").bits[0] == pytest.approx(1.36298, abs=0.011)
    assert (
        run("rate arma --ar 0.4 --ma 0.6,0.4,0.2 --sigma-w 0.5 --snr-db 0 --tol 0.02 --out m.csv")
        == 0
    )
    assert pd.read_csv("m.csv").bits[0] == pytest.approx(0.74965, abs=0.044)


def test_shaping_pilots_and_receivers_are_axes():
    line = "rate awgn --input 4pam --nu 0,1 --pilots 2,4 --receiver joint,bit --snr-db 40"
    assert run(f"{line} --out r.csv --plot r.png") == 0
    frame = pd.read_csv("r.csv")
    assert list(frame) == ["receiver", "nu", "pilots", "snr_db", *RESULTS]
    shaped = smc.maxwell_boltzmann(smc.pam(4), 1).entropy
    np.testing.assert_allclose(frame.bits, [1, 1.5, shaped / 2, shaped * 0.75] * 2, atol=1e-5)


def test_sets_of_taps_before_another_channel(key):
    line = "rate colored --ar 0.5 --ma 1 --taps dicode;1,0.5j --input gaussian --snr-db 3"
    assert run(f"{line} --out r.csv") == 0
    channel = smc.with_isi(smc.ColoredNoise([0.5], [1], 3), [1, 0.5j])
    expected = smc.information_rate(key, smc.gaussian(), channel).bits
    assert pd.read_csv("r.csv").set_index("taps").bits["1,0.5j"] == pytest.approx(expected)


def test_a_users_channel_bounded_by_a_law_from_a_file(tmp_path):
    code = "import jaxsmc\ndef link(flip): return jaxsmc.GilbertElliott(0.5, 0.5, flip, flip)"
    (tmp_path / "my_channels.py").write_text(code)
    np.save("bsc.npy", [[[[0.89, 0.11]], [[0.11, 0.89]]]])
    line = "rate my_channels:link --set flip=0.11 --auxiliary finite --aux law=bsc.npy --tol 0.02"
    assert run(f"{line} --out r.csv") == 0
    frame = pd.read_csv("r.csv")
    assert frame.bound.tolist() == ["lower", "upper"]
    np.testing.assert_allclose(frame.bits, 0.50008, atol=0.04)


@pytest.mark.long
def test_paper():
    assert run("paper --snr-db 0 --tol 0.02") == 0
    expected = {
        3: [0.97189, 0.96466, 0.88004, 0.50525, 0.18164],
        4: [0.97189, 0.97, 0.97, 0.89974, 0.74965],
    }
    for number, bits in expected.items():
        np.testing.assert_allclose(
            pd.read_csv(f"figures/figure{number}.csv").bits, bits, atol=0.044
        )
    runs = pd.read_csv("figures/figure5.csv")
    assert list(runs) == ["filter", "run", "num_symbols", *RESULTS]
    last = runs[runs.num_symbols == 100_000]
    assert len(last) == 20 and (abs(last.bits - 1.36298) < 1.25 * (last.upper - last.lower)).all()
    steps = runs[runs["filter"] == "grid"].pivot(index="num_symbols", columns="run", values="bits")
    lengths = steps.index.to_numpy()[:, None]
    scores = np.diff((steps - 1.36298) * lengths, axis=0) / np.sqrt(np.diff(lengths, axis=0))
    assert last["stderr"].iloc[0] * 100_000**0.5 == pytest.approx(scores.std(), rel=0.15)
    assert all(imread(f"figures/figure{number}.png").std() > 0 for number in (3, 4, 5))


@pytest.mark.filterwarnings("always::jaxsmc.AccuracyWarning")
def test_a_missed_tolerance_is_a_one_line_warning(capsys):
    assert run("rate wiener --sigma-w 0.5 --snr-db 10 --budget 1 --quiet") == 0
    out, err = capsys.readouterr()
    assert "False" in out and err.startswith("jaxsmc: warning:") and err.count("\n") == 1


def test_ctrl_c_saves_beside_the_old_table(key, monkeypatch, tmp_path):
    table = smc.sweep(key, smc.psk(4), smc.AWGN, {"snr_db": [0]})

    def interrupted(*args, **kwargs):
        raise smc.SweepInterrupted(table)

    monkeypatch.setattr(smc, "sweep", interrupted)
    (tmp_path / "r.csv").write_text("finished earlier")
    assert run("rate awgn --snr-db 0 --out r.csv") == 130
    assert (tmp_path / "r.csv").read_text() == "finished earlier"
    assert len(pd.read_csv("r.partial.csv")) == 1

    monkeypatch.setattr(smc, "sweep", lambda *args, **kwargs: table)
    assert run("rate awgn --snr-db 0 --out r.csv") == 0
    assert len(pd.read_csv("r.csv")) == 1 and not (tmp_path / "r.partial.csv").exists()


def test_partial_file_is_kept_if_it_is_an_input(tmp_path):
    smc.save_constellation(smc.psk(4), "r.partial.csv")
    assert run("rate awgn --input r.partial.csv --snr-db 0 --out r.csv") == 0
    assert (tmp_path / "r.csv").exists() and (tmp_path / "r.partial.csv").exists()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rate wiener --snr-db 0", "needs --sigma-w"),
        ("rate wiener --sigma-w 0.1", "--snr-db"),
        ("rate wiener --sigma-w -0.1 --snr-db 0", "sigma_w must be"),
        ("rate wiener --sigma-w nan --snr-db 0", "--sigma-w must be"),
        ("rate wiener --sigma-w 0.1 --linewidth 1 --snr-db 0", "--linewidth does not apply"),
        ("rate wiener --linewidth 1 --snr-db 0", "needs --symbol-rate"),
        ("rate awgn --sigma-w 0.1 --snr-db 0", "--sigma-w does not apply"),
        ("rate arma --sigma-w 0.1 --ar 1.2 --ma 1 --snr-db 0", "unstable"),
        ("rate arma --sigma-w 0.1 --ar 0.2 --snr-db 0", "both --ar and --ma"),
        ("rate arma --sigma-w 0.1 --snr-db 0 --method grid", "use Guided"),
        ("rate isi --snr-db 0", "needs --taps"),
        ("rate isi --taps 1,x --snr-db 0", "--taps must be"),
        ("rate fading --rho 0.9 --snr-db 0 --receiver bit", "--pilots 32, or pass --sector-known"),
        ("rate doppler --doppler 0.01 --weights 1 --snr-db 0", "both --weights and --variances"),
        ("rate gilbert-elliott --set good_to_bad=0.1", "needs --set bad_to_good"),
        ("rate gilbert-elliott --set good_to_bad=1 --set bad_to_good=1 --taps 1,1", "no taps"),
        ("rate finite --law missing.npy", "--law must be"),
        ("rate nowhere:thing --snr-db 0", "cannot load nowhere:thing"),
        ("rate awgn --snr-db 0 --aux snr_db=1", "needs --auxiliary"),
        ("rate awgn --snr-db 0 --input bpsk --transitions 1,0;0,1", "reducible"),
        ("rate fibre --snr-db 0", "fibre"),
        ("rate awgn --snr-db 10:0:2", "range"),
        ("rate awgn --snr-db 0:10:3", "do not land"),
        ("rate awgn --snr-db 0:10:0", "range"),
        ("rate awgn --snr-db 0:10:1e-9", "at most"),
        ("rate awgn --snr-db 0 --input qpsq", "--input must be"),
        ("rate awgn --snr-db 0 --tol -1", "tol must be"),
        ("rate awgn --snr-db 0 --method bootstrap:99999999999", "num_particles must be"),
        ("rate awgn --snr-db 0 --seed 4294967296", "--seed"),
        ("rate awgn --snr-db 0 --out missing/r.csv", "no folder"),
        ("rate awgn --snr-db 0 --plot r.txt", "must end in"),
        ("paper --figures 6", "--figures"),
    ],
)
def test_bad_input_is_one_line(capsys, line, message):
    assert run(line) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err


def test_a_saved_result_a_checkpoint_and_a_heat_map(capsys):
    line = "rate awgn --input 4pam --nu 0,1 --checkpoint work --device cpu --snr-db"
    assert run(f"{line} 0,5 --save r.npz --heatmap r.png") == 0
    assert smc.load("r.npz").bits.shape == (2, 2) and imread("r.png").std() > 0
    for rest, message in [
        ("0,6", "--checkpoint work was made with other settings"),
        ("0 --heatmap r.png", "--heatmap needs two axes"),
        ("0,5 --device tpu", "--device 'tpu' is not there"),
        ("0,5 --save no/r.npz", "there is no folder"),
    ]:
        assert run(f"{line} {rest}") == 2
        assert message in capsys.readouterr().err


def test_bench_compares_devices(monkeypatch):
    monkeypatch.setattr("jaxsmc.bench.NUM_PARTICLES", 100)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    assert run("bench --workloads filter --device cpu --device cpu:0") == 0
    frame = pd.read_csv("bench.csv")
    assert frame.device.tolist() == ["cpu", "cpu:0"] and imread("bench.png").std() > 0
    np.testing.assert_allclose(frame.speedup * frame.warm_s, frame.warm_s[0], rtol=1e-6)
    np.testing.assert_allclose(frame.per_second * frame.warm_s, 32 * 100 * 500, rtol=1e-6)
    assert run("bench --workloads all") == run("bench --device tpu") == 2
