"""The image holds every feature of a server, at the tested versions."""

import json
import os
import re
import subprocess

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.image import DOCKERFILE, PROGRAMS, ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
NOT_FOR_SERVERS = {"client", "dev", "docs", "mlflow", "notebook", "tensorboard", "ui"}
PINS = {
    canonicalize_name(name): version
    for name, version in re.findall(r"^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
}


def test_the_image_has_every_extra_that_a_server_can_use():
    installed = re.search(r'"/source\[(.*?)]"', DOCKERFILE)[1].split(",")
    assert set(installed) == EXTRAS.keys() - NOT_FOR_SERVERS


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"client"}))
def test_each_direct_dependency_is_pinned_to_a_version_that_it_allows(extra):
    for requirement in map(Requirement, PYPROJECT["project"]["dependencies"] + EXTRAS[extra]):
        if requirement.name != "sparkloom":
            assert PINS[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_image_installs_only_by_those_pins():
    installs = re.findall(r"pip install [^&\n]*", DOCKERFILE)
    assert installs and all(re.search(r" -c \S*/constraints\.txt ", each) for each in installs)
    assert f"\nARG SPARK_VERSION={PINS['pyspark']}\n" in DOCKERFILE


def test_the_build_is_given_every_file_that_it_reads():
    project, wheel = PYPROJECT["project"], PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = ["pyproject.toml", project["readme"], *project["license-files"], *wheel["packages"]]
    needed += [*wheel["force-include"], *re.findall(r"(?:source=|/source/)([\w./-]+)", DOCKERFILE)]
    let_in = re.findall(r"^!(.+)$", (ROOT / "deploy" / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    for path in [*(ROOT / name for name in needed), *PROGRAMS.values()]:
        assert path.exists() and any(path.is_relative_to(ROOT / each) for each in let_in), path


def discover(folder, nvidia_smi):
    """Runs the script that the chart names, from the image."""
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
    (folder / "nvidia-smi").chmod(0o755)
    config = (ROOT / "deploy" / "chart" / "templates" / "config.yaml").read_text()
    script = PROGRAMS[re.search(r"gpu\.discoveryScript=(\S+)", config)[1]]
    return subprocess.run([script], env={"PATH": f"{folder}:{os.defpath}"}, capture_output=True, text=True)


def test_the_discovery_script_lists_each_gpu_once(tmp_path):
    listing = "GPU 0: A100 (UUID: GPU-a)\n  MIG 1g.5gb Device 0: (UUID: MIG-b)\nGPU 1: A100 (UUID: GPU-c)"
    found = json.loads(discover(tmp_path, f"echo '{listing}'").stdout)
    assert found == {"name": "gpu", "addresses": ["0", "1"]}


def test_the_discovery_script_says_why_it_finds_none(tmp_path):
    result = discover(tmp_path, "echo No devices were found; exit 6")
    assert result.returncode and re.search("runtime class.*No devices were found", result.stderr)
