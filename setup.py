"""Maps the source folders to packages. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

PLUGINS = find_packages("plugins")
RECIPES = {"reidkit.configs": "configs", "reidkit.projects": "projects"}

setup(
    packages=[*find_packages(include=["reidkit", "reidkit.*"]), *PLUGINS, *RECIPES],
    package_dir={"reidkit": "reidkit", **{name: f"plugins/{name}" for name in PLUGINS if "." not in name}, **RECIPES},
    package_data={"": ["py.typed", "templates/*"], **{name: ["**/*.yaml"] for name in RECIPES}},
    include_package_data=False,
)
