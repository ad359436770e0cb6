"""Hands settings.ini to setuptools, and puts the sample data inside the installed package."""

from configparser import ConfigParser

from setuptools import find_packages, setup

settings = ConfigParser()
settings.read("settings.ini", encoding="utf-8")
project = settings["project"]

setup(
    version=project["version"],
    install_requires=project["requirements"].strip().splitlines(),
    extras_require={name: text.strip().splitlines() for name, text in settings["extras"].items()},
    entry_points={"console_scripts": project["console_scripts"].split()},
    packages=[*find_packages(include=["trainlib*"]), "trainlib.data_samples"],
    package_dir={"trainlib": "trainlib", "trainlib.data_samples": "data_samples"},
    package_data={"trainlib": ["py.typed"], "trainlib.data_samples": ["**/*"]},
)
