"""Models going up from a client and down to it, a chunk at a time."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

from sparkloom_protos.errors import DataError, NotAllowedError, NotFoundError, PlanError
from sparkloom_protos.model_files import select_model_files
from sparkloom_protos.rules import CHUNK_BYTES, TASK_FILE
from sparkloom_protos.v1 import models_pb2
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_server.config import Config
from sparkloom_server.coordinator.catalog.conversions import Conversions
from sparkloom_server.coordinator.catalog.sources import Base, admitted, as_it_is
from sparkloom_server.coordinator.tenancy import limits
from sparkloom_server.coordinator.tenancy.namespace import FILES, UPLOADS, Namespace
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.store.progress import doing
from sparkloom_server.store.store import Files, Store
from sparkloom_server.tasks.registry import kind_of, task_class
from sparkloom_server.tasks.saved_task import saved_text, shaping_settings

# Listing an upload for each of its chunks would take quadratic time.
_CHUNKS_BETWEEN_COUNTS = 16


def receive_chunk(config: Config, namespace: Namespace, chunk: models_pb2.UploadChunk) -> None:
    if len(chunk.data) > CHUNK_BYTES or chunk.offset % CHUNK_BYTES or not chunk.upload_id:
        raise PlanError(f"A chunk needs an upload_id, at most {CHUNK_BYTES} bytes, and an aligned offset.")
    folder = f"{namespace.folder}/{UPLOADS}/{chunk.upload_id}"
    try:
        limits.check_upload(config, max(chunk.total_bytes, chunk.offset + len(chunk.data)))
        if chunk.offset % (CHUNK_BYTES * _CHUNKS_BETWEEN_COUNTS) == 0:
            arrived = namespace.bytes_in(folder)
            to_come = max(chunk.total_bytes - arrived, 0) if chunk.total_bytes else len(chunk.data)
            limits.check_upload(config, arrived + to_come)
            limits.check_room(config, namespace, to_come)
    except NotAllowedError:
        namespace.store.delete_folder(folder)
        raise
    namespace.store.write(f"{folder}/{chunk.file}-{chunk.offset}", chunk.data)


def arrived_chunks(namespace: Namespace, upload: models_pb2.UploadRef) -> models_pb2.ChunkList:
    if not upload.upload_id:
        raise PlanError("Name the upload by its upload_id.")
    arrived = models_pb2.ChunkList()
    for name in namespace.store.list(f"{namespace.folder}/{UPLOADS}/{upload.upload_id}"):
        file, offset = map(int, name.split("-"))
        arrived.chunks.add(file=file, offset=offset)
    return arrived


def finish_upload(config: Config, namespace: Namespace, upload: models_pb2.FinishUpload) -> ModelRecord:
    """`config` is the tenant's."""
    if not upload.name or not upload.upload_id:
        raise PlanError("An upload needs a name and an upload_id.")
    model_id = upload.model_id or upload.upload_id
    if finished := namespace.models.get(model_id):
        return finished
    chunks = f"{namespace.folder}/{UPLOADS}/{upload.upload_id}"
    target, files = namespace.new_folder(FILES), {}

    def content(number: int, file: models_pb2.FileInfo) -> Iterator[bytes]:
        for offset in range(0, file.size_bytes, CHUNK_BYTES):
            chunk = namespace.store.read(f"{chunks}/{number}-{offset}")
            if chunk is None:
                return
            yield chunk

    contents = {file.name: partial(content, number, file) for number, file in enumerate(upload.files)}
    if stray := contents.keys() - select_model_files(contents, lambda name: b"".join(contents[name]())):
        raise PlanError(f"{min(stray)!r} is not a file of a model, so it cannot be uploaded.")

    try:
        limits.check_upload(config, size := sum(file.size_bytes for file in upload.files))
        limits.check_room(config, namespace)
        with doing("checking the upload", size) as progress:
            for number, file in enumerate(upload.files):
                files[file.name] = namespace.store.put(target, progress.counted(content(number, file)))
                if files[file.name].sha256 != file.sha256:
                    raise DataError(
                        f"{file.name} did not arrive whole, so nothing was stored. Upload it again."
                    )
        model_spec = admitted(config, namespace.store, Base(files, ""), upload.task)
        record = namespace.publish(ModelRecord(model_id, upload.name, 0, model_spec, "upload", time.time()))
    except (DataError, NotAllowedError, PlanError):
        namespace.store.delete_folder(target)
        namespace.store.delete_folder(chunks)
        raise
    namespace.store.delete_folder(chunks)
    return record


def export(
    conversions: Conversions, namespace: Namespace, record: ModelRecord, wanted: models_pb2.ExportModel
) -> models_pb2.FileList:
    spec = record.model_spec
    if wanted.adapter:
        if wanted.format not in ("", "transformers"):
            raise PlanError(f"An adapter alone has no {wanted.format} format. Leave out adapter.")
        return _listed(conversions.adapter(namespace, record, wanted.precision))
    if wanted.format == "onnx":
        files = conversions.onnx(namespace, record, wanted.precision)
    else:
        save_again = _files_lack_settings(namespace.store, record)
        files = conversions.weights(namespace, record, wanted.precision, save_again=save_again)
    if wanted.format == "mlflow":
        files = conversions.mlflow(namespace, record, files)
    listed = _listed({name: file for name, file in files.items() if name != TASK_FILE})
    exported = spec.trained(files).folder(namespace.store)
    listed.saved_task = saved_text(spec.task, spec.labels, exported.config)
    return listed


def _listed(files: Files) -> models_pb2.FileList:
    return models_pb2.FileList(
        files=[{"name": name, "size_bytes": file.size, "sha256": file.sha256} for name, file in files.items()]
    )


def _files_lack_settings(store: Store, record: ModelRecord) -> bool:
    """Whether other libraries, given the files as they are stored, would predict otherwise than we do."""
    spec, kind = record.model_spec, kind_of(record.model_spec.task)
    settings, folder = shaping_settings(spec.task), spec.folder(store)
    if not task_class(kind).has_base_model:
        return False
    if record.job_id:
        limit = (folder.read_json("tokenizer_config.json") or {}).get("model_max_length")
        lacks_language = "language" in settings and not folder.generation_config.get("language")
        return lacks_language or settings.get("max_length", limit) != limit
    if getattr(getattr(spec.task, kind), "chat_template_kwargs", ""):
        return True
    try:
        plain = as_it_is(store, Base(spec.files, ""), Task(**{kind: {}}))
    except PlanError:
        return bool(settings)
    names = [each.labels and each.labels.names for each in (spec, plain)]
    return settings != shaping_settings(plain.task) or names[0] != names[1]


def read_chunk(namespace: Namespace, record: ModelRecord, request: models_pb2.ReadFile) -> bytes:
    for file in (file for files in record.every_files for file in files.values()):
        if file.sha256 == request.sha256:
            return namespace.store.read_chunk(file, request.offset)
    raise NotFoundError("The model has no such file.")
