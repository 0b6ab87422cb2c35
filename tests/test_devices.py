import inspect

import jax
import numpy as np
import pytest

import jaxsmc as smc
from jaxsmc import cli, devices, host_memory
from jaxsmc.keys import as_batchable_key

FUNCTIONS = [
    "information_rate",
    "sweep",
    "auxiliary_bounds",
    "entropy_rate",
    "required_snr",
    "optimize_input",
    "fit",
    "achievable_rate",
]
UNLIMITED_V1 = 2**63 - 4096


@pytest.mark.quick
@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("tpu", "'tpu' is not there: JAX finds only cpu:0"),
        ("cpu:99", "'cpu:99' is not there"),
        ("fast", "device must be"),
        (0, "device must be"),
        ([], "device must be"),
    ],
)
def test_information_rate_rejects_invalid_device(key, device, message):
    with pytest.raises(ValueError, match=message):
        smc.information_rate(key, smc.psk(4), smc.AWGN(0), device=device)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_missing_device_is_rejected_before_other_arguments(name):
    function = getattr(smc, name)
    assert inspect.signature(function).parameters["device"].kind is inspect.Parameter.KEYWORD_ONLY
    with pytest.raises(ValueError, match="device 'cpu:99' is not there"):
        function(None, device="cpu:99")


@pytest.mark.parametrize(
    "command", ["rate missing:Model", "optimize missing:Model", "paper", "capture x y", "bench"]
)
def test_command_rejects_missing_device_before_any_file_access(
    command, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert cli.run(f"{command} --device cpu:99".split()) == 2
    assert capsys.readouterr().err.startswith("jaxsmc: error: --device 'cpu:99' is not there")
    assert not any(tmp_path.iterdir())


def test_backend_failure_is_reported_with_the_device(monkeypatch):
    def raise_error(**_):
        raise RuntimeError("Unable to initialize backend 'cuda'")

    monkeypatch.setattr(jax, "local_devices", raise_error)
    with pytest.raises(ValueError, match="device 'gpu' is not available: Unable to initialize"):
        devices.find_devices("gpu")


def test_device_is_accepted_by_name_or_as_an_object(key):
    for device in "CPU", "cpu:0", jax.devices("cpu")[0], jax.devices("cpu")[:1]:
        rate = smc.information_rate(key, smc.psk(4), smc.AWGN(0), device=device)
        assert rate.settings["devices"] == "1 x cpu"


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_committed_threefry_key_keeps_its_value_but_not_its_device(make_key):
    committed = jax.device_put(make_key(7), jax.devices()[0])
    key = devices.on_device(lambda key: key)(key=committed)
    assert not key.committed and key == jax.random.key(7)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rbg_keys_become_distinct_threefry_keys(impl):
    get_key = devices.on_device(lambda key: as_batchable_key(key))
    with jax.default_prng_impl(impl):
        keys = [get_key(jax.random.key(seed)) for seed in range(4)]
        assert get_key(jax.random.PRNGKey(3)) == keys[3]
        assert get_key(np.array([0, 7], np.uint32)) == jax.random.key(7, impl="threefry2x32")
    assert {jax.random.key_impl(key) for key in keys} == {"threefry2x32"}
    assert len({tuple(jax.random.key_data(key).tolist()) for key in keys}) == 4


def test_rbg_point_of_a_sweep_equals_information_rate():
    with jax.default_prng_impl("rbg"):
        key, source = jax.random.key(1), smc.symbols(2)
        values = [0.1, 0.2, 0.3, 0.4, 0.5]
        axes = {"good_to_bad": [0.1], "bad_to_good": values}
        table = smc.sweep(key, source, smc.GilbertElliott, axes, tol=0.002)
        channels = [smc.GilbertElliott(0.1, value) for value in values]
        expected = [smc.information_rate(key, source, c, tol=0.002).bits for c in channels]
    np.testing.assert_allclose(table.bits[0], expected, atol=1e-6, rtol=0)
    assert table.attrs["key"].startswith("rbg")  # by which its checkpoints are identified


@pytest.mark.parametrize(
    ("groups", "filesystem", "mount_root", "limits"),
    [
        ("0::/job/task", "cgroup2", "/", {"job/memory.max": 5000, "job/task/memory.max": "max"}),
        ("0::/", "cgroup2", "/", {"memory.max": 5000}),
        (
            "4:cpu,memory:/job/task\n3:pids:/other\n0::/",
            "cgroup",
            "/",
            {"memory.limit_in_bytes": UNLIMITED_V1, "job/task/memory.limit_in_bytes": 5000},
        ),
        ("4:memory:/docker/abc", "cgroup", "/docker/abc", {"memory.limit_in_bytes": 5000}),
    ],
)
def test_device_memory_obeys_the_cgroup_limit(
    tmp_path, monkeypatch, request, groups, filesystem, mount_root, limits
):
    mount_point = tmp_path / "mount"
    (mount_point / "job/task").mkdir(parents=True)
    for name, limit in limits.items():
        (mount_point / name).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(groups)
    (tmp_path / "mountinfo").write_text(
        f"40 36 0:36 {mount_root} {mount_point} rw shared:9 - {filesystem} cgroup rw\n"
    )
    monkeypatch.setattr(host_memory, "_PROC_DIRECTORY", tmp_path)
    devices._read_device_memory.cache_clear()
    request.addfinalizer(devices._read_device_memory.cache_clear)
    with devices.using("cpu"):
        assert devices.device_memory() == 5000
        (tmp_path / "cgroup").unlink()
        assert devices.device_memory() == 5000  # the files are read once
    assert 2**28 < host_memory.read_memory_limit() < UNLIMITED_V1
