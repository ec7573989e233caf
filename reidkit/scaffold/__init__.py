"""The package that `reidkit new-plugin` writes."""

import re
from pathlib import Path

import jinja2

from reidkit.errors import UsageError
from reidkit.registry import Registry
from reidkit.utils.files import replacing, write_text


def new_plugin(name: str, kind: str = "labeler", folder: Path | None = None) -> Path:
    """Write a package that registers one component called `name`, and return its folder."""
    component, folder = name.lower().replace("-", "_").removeprefix("reidkit_"), folder or Path(name)
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", component):
        raise UsageError(f"A plugin's name is a letter, then letters, digits, hyphens or underscores. '{name}' is not.")
    package, registry = f"reidkit_{component}", Registry.discover()
    for each in [*registry.components(kind), *registry.components("method"), *registry.components("labeler")]:
        if (each.kind, each.name) == (kind, component) or each.factory.__module__.partition(".")[0] == package:
            raise UsageError(f"The name '{component}' is taken by the plugin {each.plugin}. Choose another.")
    if folder.exists():
        raise UsageError(f"{folder} already exists. Choose another name, or another --output.")
    names = {"kind": kind, "name": component, "package": package, "cls": f"{component}_{kind}".title().replace("_", "")}
    names["key"] = f"method.losses.{component}" if kind == "loss" else kind
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"{kind}.py": f"src/{package}/__init__.py",
        "test.py": f"tests/test_{component}.py",
    }
    templates = jinja2.Environment(loader=jinja2.PackageLoader("reidkit.scaffold"), keep_trailing_newline=True)
    with replacing(folder.absolute()) as scratch:
        for template, path in files.items():
            write_text(scratch / path, templates.get_template(f"{template}.jinja").render(names))
    return folder
