"""Hands settings.ini to setuptools."""

from configparser import ConfigParser

from setuptools import setup

settings = ConfigParser()
settings.read("settings.ini", encoding="utf-8")
project = settings["project"]

setup(
    version=project["version"],
    install_requires=project["requirements"].strip().splitlines(),
    extras_require={name: text.strip().splitlines() for name, text in settings["extras"].items()},
    entry_points={"console_scripts": project["console_scripts"].split()},
)
