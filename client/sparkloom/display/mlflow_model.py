"""An MLflow model's folder, from what the server sent. Its code is only copied, so this needs no torch."""

from __future__ import annotations

import json
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sparkloom_protos.rules import MLFLOW_KIT


def save(files: Path, target: Path) -> None:
    from mlflow import __version__, models, pyfunc

    with zipfile.ZipFile(archive := files / MLFLOW_KIT) as opened:
        opened.extractall(unpacked := target.with_name("kit"))
    archive.unlink()
    kit = json.loads((unpacked / "kit.json").read_text())
    signature = models.ModelSignature.from_dict(kit["signature"])
    # MLflow then leaves inputs to the model. Its own check takes named columns or plain lists, never both.
    signature._is_signature_from_type_hint = True
    # The full mlflow would bring a tracking server, and its limits on the versions of pandas and pyarrow.
    requirements = [f"mlflow-skinny=={__version__}", *kit["requirements"]]
    with _without_advice():
        pyfunc.save_model(
            str(target),
            loader_module=kit["loader_module"],
            data_path=str(files),
            code_paths=list(map(str, (unpacked / "code").iterdir())),
            signature=signature,
            pip_requirements=requirements,
        )
    # MLflow notes this process's Python, but the packages and any pickled functions are for the server's.
    for name in ("MLmodel", "python_env.yaml", "conda.yaml"):
        text = (target / name).read_text(encoding="utf-8")
        changed = re.sub(r"(?m)^( *python(_version)?: |- python=).*", rf"\g<1>{kit['python']}", text)
        (target / name).write_text(changed, encoding="utf-8")


@contextmanager
def _without_advice() -> Iterator[None]:
    """MLflow would ask for an input example, and list each requirement that a thin client lacks."""
    logger = logging.getLogger("mlflow.utils.requirements_utils")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*input example")
            yield
    finally:
        logger.disabled = was_disabled
