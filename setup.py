"""Hands settings.ini to setuptools, and puts the sample data and the course inside the package."""

from configparser import ConfigParser

from setuptools import find_packages, setup

settings = ConfigParser()
settings.read("settings.ini", encoding="utf-8")
project = settings["project"]
CARRIED = {
    "data_samples": ["**/*"],
    "nbs": ["**/*.ipynb", "lib/pictures/*", "lib/sounds/*"],
    "docs": ["*.md"],
}

setup(
    version=project["version"],
    install_requires=project["requirements"].strip().splitlines(),
    extras_require={name: text.strip().splitlines() for name, text in settings["extras"].items()},
    entry_points={"console_scripts": project["console_scripts"].split()},
    packages=find_packages(include=["trainlib*"]) + [f"trainlib.{name}" for name in CARRIED],
    package_dir={"trainlib": "trainlib"} | {f"trainlib.{name}": name for name in CARRIED},
    package_data={"trainlib": ["py.typed"]} | {f"trainlib.{n}": CARRIED[n] for n in CARRIED},
    exclude_package_data={"trainlib.nbs": ["runs/*", "*/runs/*"]},
)
