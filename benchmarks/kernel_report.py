"""Kernels and bytes per filter step on an NVIDIA GPU, counted on a machine that has none.

    pip install --no-deps --target PLUGIN_DIRECTORY jax-cuda13-plugin jax-cuda13-pjrt
    PYTHONPATH=PLUGIN_DIRECTORY python benchmarks/kernel_report.py DEVICE_DESCRIPTION [ROW ...]

Both packages must have the version of JAX, and `ptxas` must be on PATH. DEVICE_DESCRIPTION is a
GpuTargetConfigProto in text format, such as h100_sxm.txtpb of the OpenXLA project.

The bytes of a kernel are those of its operands and results. That ignores caches, and counts a
whole operand even where one element is read, so it is a model and not a timing.
"""

import argparse
import importlib.util
import math
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src import xla_bridge
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxsmc as smc
from jaxsmc.compilation import COMPILER_OPTIONS
from jaxsmc.filters.kernel import Observation, Truth, drive
from jaxsmc.filters.methods import Setting
from jaxsmc.paper import figure_4_channel

NUM_STEPS = 251  # a prime, so that the time axis of an array is known by its length
LAUNCHED_OPCODES = ("fusion", "custom-call", "copy", "sort", "fft")
CHANNELS = {
    "walk": partial(smc.WienerPhaseNoise, 0.5),
    "arma": partial(figure_4_channel, 0.5),
    "fading": partial(smc.GaussMarkovFading, 0.99),
}


class Row(NamedTuple):
    """A batch of filters for p(y) with QPSK inputs, each with its own key, SNR and outputs."""

    channel: str
    method: Any
    num_filters: int
    is_conditional: bool = False
    max_kernels: float = math.inf
    max_bytes: float = math.inf


ROWS = {
    "bootstrap": Row("walk", smc.Bootstrap(10_000), 1024, max_kernels=12, max_bytes=75),
    "guided": Row("arma", smc.Guided(64), 8192, max_bytes=130),
    "kalman": Row("fading", smc.MixtureKalman(16), 8192),
    "grid": Row("walk", smc.Grid(64), 8192),
    "bootstrap-conditional": Row("walk", smc.Bootstrap(1024), 1024, is_conditional=True),
    "guided-conditional": Row("arma", smc.Guided(64), 8192, is_conditional=True),
    "kalman-conditional": Row("fading", smc.MixtureKalman(16), 8192, is_conditional=True),
}


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str


def load_device(description: Path) -> Any:
    """Return a device for which programs compile but do not run."""
    plugin = importlib.util.find_spec("jax_plugins") and importlib.util.find_spec(
        "jax_plugins.xla_cuda13"
    )
    if not plugin or not plugin.origin:
        sys.exit(f"jax-cuda13-pjrt=={jax.__version__} is not importable; see --help")
    jax.devices()  # registers the plugin, if it finds a driver
    if "cuda" not in xla_bridge._topology_factories:
        library = Path(plugin.origin).parent / "xla_cuda_plugin.so"
        xla_bridge.register_plugin("cuda", library_path=str(library))
    config = description.read_text()
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1").devices[
        0
    ]


def build_program(row: Row) -> tuple[Callable[..., jax.Array], tuple]:
    """Return the function of one filter, and example arguments."""
    source, key, make_channel = smc.psk(4), jax.random.key(0), CHANNELS[row.channel]
    channel, x = make_channel(10.0), source.sample(key, NUM_STEPS)
    states, y = smc.simulate(key, channel, inputs=x)

    def run_unconditional(key: jax.Array, snr_db: jax.Array, y: jax.Array) -> jax.Array:
        result = smc.run_filter(key, make_channel(snr_db), y, source=source, method=row.method)
        return result.log_likelihood

    def run_conditional(key: jax.Array, snr_db: jax.Array, y: jax.Array, truth: Truth) -> jax.Array:
        kernel = method.build(make_channel(snr_db), source)
        observations = Observation(None, y, truth=truth)
        return drive(kernel, key, kernel.init(key), observations, jnp.arange(NUM_STEPS))[1].sum()

    if not row.is_conditional:
        return run_unconditional, (key, jnp.float32(10), y)
    method = row.method.prepare(Setting(channel, source, x[0], y[0]))
    return run_conditional, (key, jnp.float32(10), y, Truth(states, x, jnp.ones(NUM_STEPS, bool)))


@mock.patch("jaxsmc.devices._platform", lambda: "gpu")  # for the choices made while tracing
def compile_row(row: Row, device: Any, options: dict[str, Any]) -> str:
    """Return the optimized HLO of the whole batch."""
    function, examples = build_program(row)
    sharding = NamedSharding(Mesh([device], "device"), PartitionSpec())
    arguments = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((row.num_filters, *a.shape), a.dtype, sharding=sharding),
        examples,
    )
    program = jax.jit(jax.vmap(function), compiler_options=options)
    return program.lower(*arguments).compile().as_text()


def parse_computations(hlo: str) -> dict[str, list[Instruction]]:
    computations: dict[str, list[Instruction]] = {}
    for line in hlo.splitlines():
        if header := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
            instructions = computations[header[1]] = []
        elif parts := re.match(r" +(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)", line):
            name, shape, opcode, operands, attributes = parts.groups()
            operand_names = re.findall(r"%([^\s,]+)", operands)
            instructions.append(Instruction(name, shape, opcode, operand_names, attributes))
    return computations


def count_step_bytes(shape: str) -> int:
    """Return the size of an HLO shape. Of an array with a time axis, a step accesses one slice."""
    byte_count = 0
    for dtype, dimensions in re.findall(r"(\w+)\[([\d,]*)\]", shape):
        sizes = [size for size in map(int, re.findall(r"\d+", dimensions)) if size != NUM_STEPS]
        byte_count += math.prod(sizes) * (1 if dtype == "pred" else int(dtype.lstrip("bcfsu")) // 8)
    return byte_count


def list_step_kernels(hlo: str) -> Iterator[tuple[Instruction, int]]:
    """Yield each kernel in the body of the time loop, with its bytes."""
    computations = parse_computations(hlo)
    (loop,) = (
        instruction
        for instructions in computations.values()
        for instruction in instructions
        if f'"known_trip_count":{{"n":"{NUM_STEPS}"' in instruction.attributes
    )
    body = computations[re.findall(r"body=%([^\s,]+)", loop.attributes)[0]]
    sizes = {instruction.name: count_step_bytes(instruction.shape) for instruction in body}
    for instruction in body:
        if instruction.opcode in LAUNCHED_OPCODES:
            yield (
                instruction,
                sum(sizes[name] for name in (instruction.name, *instruction.operands)),
            )


def format_count(count: float, limit: float) -> str:
    target = "" if limit == math.inf else f"({'<=' if count <= limit else 'exceeds'} {limit})"
    return f"{count:8.0f} {target:14}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device_description", type=Path)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; by default all")
    parser.add_argument("--list-kernels", action="store_true", help="print every kernel")
    parser.add_argument("--xla-defaults", action="store_true", help="omit jaxsmc's XLA options")
    arguments = parser.parse_args()
    if unknown_rows := set(arguments.rows) - set(ROWS):
        parser.error(f"rows must be among {', '.join(ROWS)}; got {', '.join(unknown_rows)}")
    if not arguments.device_description.is_file():
        parser.error(f"device_description is not a file: {arguments.device_description}")
    jax.config.update("jax_platforms", "cpu")
    device = load_device(arguments.device_description)
    options = {} if arguments.xla_defaults else COMPILER_OPTIONS
    print(f"JAX {jax.__version__}; kernels per step, and bytes per step and particle or bin")
    print(f"{'row':23}{'method':19}{'filters':>8}{'kernels':>9}{'':14}{'bytes':>9}")
    for name in arguments.rows or ROWS:
        row = ROWS[name]
        kernels = list(list_step_kernels(compile_row(row, device, options)))
        element_count = row.num_filters * row.method.size
        step_bytes = sum(byte_count for _, byte_count in kernels) / element_count
        print(
            f"{name:23}{row.method!r:19}{row.num_filters:8}",
            format_count(len(kernels), row.max_kernels) + format_count(step_bytes, row.max_bytes),
            flush=True,
        )
        for kernel, byte_count in kernels if arguments.list_kernels else ():
            shape = re.sub(r"\{[^}]*\}|/\*.*?\*/", "", kernel.shape)
            print(f"  {byte_count / element_count:6.1f}  {kernel.name:42} {shape}")


if __name__ == "__main__":
    main()
