"""Options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option


def check_device(device: str | None) -> str | None:
    """Reject a missing device before any input is read. This initializes JAX's backends."""
    if device is not None:
        from jaxsmc.devices import find_devices

        find_devices(device)
    return device


SNR_HELP = "Es/N0 in dB: a list, or START:STOP:STEP with both ends."
SnrDb = Annotated[str, Option(help=SNR_HELP)]
Tol = Annotated[float, Option(help="Half-width of the 95% intervals, in bits.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seed of the random numbers.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress bar.")]
MethodName = Annotated[
    str,
    Option(
        help="auto, exact, grid, mixture-kalman, guided, auxiliary, independent or bootstrap; or "
        "sized, as guided:256."
    ),
]
DEVICE_HELP = "cpu, gpu, or gpu:0,1.  [default: all GPUs, if there is one]"
Device = Annotated[str | None, Option(help=DEVICE_HELP, callback=check_device)]
Save = Annotated[
    Path | None, Option(help="Write the whole result, with its settings, to this .npz file.")
]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A command with dataclasses among its arguments, as one that takes each of their fields."""
    own = inspect.signature(command).parameters.values()
    groups: Any = {p.name: p.annotation for p in own if dataclasses.is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [part for p in own for part in (fields[p.name].values() if p.name in groups else [p])]

    @functools.wraps(command)
    def run(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(**{field: options.pop(field) for field in fields[name]})
        command(**options)

    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


def make_key(seed: int) -> Any:
    import jax

    return jax.random.key(seed)
