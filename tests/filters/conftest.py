import jax
import pytest

from jaxsmc.filters import platforms


@pytest.fixture(scope="module", params=["cpu", "accelerator"])
def implementation(request):
    """Run a module twice on the CPU, the second time with the code that a GPU runs."""
    if request.param == "cpu":
        yield request.param
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platforms, "select_cpu_implementation", lambda cpu, accelerator: accelerator)
        patch.setattr("jaxsmc.devices._platform", lambda: "gpu")
        jax.clear_caches()
        yield request.param
    jax.clear_caches()
