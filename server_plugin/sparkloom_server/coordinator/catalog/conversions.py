"""A stored model's files in the form that a download or a job asks for. Each is made once, and then kept."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sparkloom_protos.errors import PlanError
from sparkloom_protos.rules import MLFLOW_KIT
from sparkloom_protos.v1.user_code_pb2 import Hooks
from sparkloom_server.config import Config
from sparkloom_server.coordinator.spark.stage_view import Stage
from sparkloom_server.coordinator.spark.stages import StageLauncher
from sparkloom_server.coordinator.tenancy import policy
from sparkloom_server.coordinator.tenancy.namespace import FILES, WORK, Namespace
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.inference.conversion import convert_adapter, convert_weights
from sparkloom_server.inference.mlflow_kit import kit_for
from sparkloom_server.inference.onnx_export import export_onnx
from sparkloom_server.models.model_folder import ADAPTER_FOLDER
from sparkloom_server.store import codec
from sparkloom_server.store.progress import doing
from sparkloom_server.store.store import Files
from sparkloom_server.tasks.base import InferenceTask
from sparkloom_server.tasks.model_spec import SPEC_FILE, ModelSpec


class Conversions:
    def __init__(self, config: Config, launcher: StageLauncher) -> None:
        self._config = config
        self._launcher = launcher

    def weights(
        self, namespace: Namespace, record: ModelRecord, precision: str = "", *, save_again: bool = False
    ) -> Files:
        """With any adapter merged. `save_again` puts the task's settings into the library's own files."""
        folder = record.model_spec.folder(namespace.store)
        if folder.has_adapter:
            precision, activity = precision or folder.merging_precision, "merging the adapter into its base"
        elif precision or save_again:
            activity = "converting the model"
        else:
            return record.model_spec.files
        convert = partial(convert_weights, precision, save_again)
        return self._kept(namespace, record, f"transformers in {precision or 'its type'}", convert, activity)

    def adapter(self, namespace: Namespace, record: ModelRecord, precision: str) -> Files:
        files, prefix = record.model_spec.files, f"{ADAPTER_FOLDER}/"
        if not record.model_spec.folder(namespace.store).has_adapter:
            raise PlanError("This model was trained without lora=, so it has no adapter.")
        if precision:
            convert, name = partial(convert_adapter, precision), f"adapter in {precision}"
            files = files | self._kept(namespace, record, name, convert, "converting the adapter")
        return {name.removeprefix(prefix): file for name, file in files.items() if name.startswith(prefix)}

    def onnx(self, namespace: Namespace, record: ModelRecord, precision: str) -> Files:
        if precision not in ("", "fp32"):
            raise PlanError(
                f'ONNX is written in fp32, so precision="{precision}" cannot apply. Leave it out.'
            )
        if type(task := record.model_spec.plan(namespace.store)).graph is InferenceTask.graph:
            task.graph()  # Refuses, without a slot.
        return self._kept(namespace, record, "onnx in fp32", export_onnx, "converting the model to ONNX")

    def mlflow(self, namespace: Namespace, record: ModelRecord, weights: Files) -> Files:
        spec, store = record.model_spec, namespace.store
        kit = kit_for(spec.plan(store))
        # It changes with the server's code and packages.
        if (described := record.exports.get(name := f"mlflow {hashlib.sha256(kit).hexdigest()}")) is None:
            bare = ModelSpec(spec.task, {}, spec.labels, trust_remote_code=spec.trust_remote_code)
            with namespace.writing():
                folder = namespace.new_folder(FILES)
                contents = {SPEC_FILE: codec.encode(bare), MLFLOW_KIT: kit}
                described = {file: store.put(folder, data) for file, data in contents.items()}
                namespace.add_export(record.id, name, described)
        return weights | described

    def _kept(
        self,
        namespace: Namespace,
        record: ModelRecord,
        name: str,
        convert: Callable[..., Files],
        activity: str,
    ) -> Files:
        if name in record.exports:
            return record.exports[name]
        # Hooks shape training alone, and are not opened.
        spec = replace(record.model_spec, hooks=Hooks())
        policy.check_model_spec(self._config.for_tenant(namespace.owner), spec)
        with namespace.writing(), doing(activity) as progress:

            def show(stage: Stage) -> None:
                progress.activity = stage.activity(activity) if stage.started else "waiting for a free slot"

            stages = self._launcher.stages(namespace.owner, namespace.new_folder(WORK))
            [files] = stages.run([partial(convert, spec, namespace.new_folder(FILES))], Files, watch=show)
            namespace.add_export(record.id, name, files)
        return files
