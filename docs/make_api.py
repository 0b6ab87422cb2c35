"""Write api.md from the docstrings: `python docs/make_api.py`."""

import ast
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import jaxsmc as smc

SECTIONS = {
    "Rates": ("rates", "sweeps"),
    "Sources": ("sources",),
    "Channels": ("channels",),
    "Shaping and fitting": ("shaping",),
    "Captures": ("capture",),
    "Filters": ("filters",),
    "Writing a model": ("model", "linear", "angles", "growth"),
    "Applications": ("models",),
    "Files and plots": ("files", "tables", "plots", "heatmap"),
    "Errors": ("errors",),
}


def signature(function) -> str:
    if inspect.isclass(function) and issubclass(function, BaseException):
        return ""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return re.sub(r"=<.*?>(?=[,)])", "=...", str(inspect.Signature(plain)))


def prose(documented) -> str:
    """The docstring, with its arguments as a list and its example as a block."""
    parts = []
    for part in inspect.cleandoc(documented.__doc__ or "").split("\n\n"):
        if part.startswith(">>>"):
            part = f"```pycon\n{part}\n```"
        elif part.startswith("Args:"):
            part = re.sub(r"^(\w[\w, ]*):", r"- `\1`:", textwrap.dedent(part[6:]), flags=re.M)
        parts.append(part)
    return "\n\n".join(parts)


def members(cls) -> list[str]:
    """Its own fields and methods that have a docstring."""
    body, found = ast.parse(inspect.getsource(cls)).body[0].body, {}
    for node, after in itertools.pairwise([*body, None]):
        if isinstance(node, ast.AnnAssign) and isinstance(after, ast.Expr):
            found[node.target.id] = after.value.value
        elif isinstance(node, ast.FunctionDef):
            member = getattr(cls, node.name)
            found[node.name + signature(member) if callable(member) else node.name] = (
                ast.get_docstring(node)
            )
    return [
        f"- `.{name}`: {' '.join(text.split(chr(10) * 2)[0].split())}"
        for name, text in found.items()
        if text and not name.startswith("_")
    ]


def page() -> str:
    public = {name: getattr(smc, name) for name in smc.__all__}
    public |= {f"models.{name}": getattr(smc.models, name) for name in smc.models.__all__}
    homes = {home: title for title, packages in SECTIONS.items() for home in packages}
    entries = {title: [] for title in SECTIONS}
    for name, thing in public.items():
        listed = "\n".join(members(thing)) if inspect.isclass(thing) else ""
        call = textwrap.fill(name + signature(thing), 96, subsequent_indent="    ")
        entries[homes[thing.__module__.split(".")[1]]] += [
            f"### {name}",
            f"```\n{call}\n```",
            prose(thing),
            listed,
        ]
    parts = ["# API reference", "Made from the docstrings by `python docs/make_api.py`."]
    for title, own in entries.items():
        parts += [f"## {title}", *own]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
