"""What a cascade's student is built on, and the model that it is stored as."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from sparkloom_protos.errors import NotAllowedError, NotFoundError, PlanError, UnreachableError
from sparkloom_protos.model_files import PROBE_FILE
from sparkloom_protos.rules import TASK_FILE
from sparkloom_protos.v1.models_pb2 import ModelSource
from sparkloom_protos.v1.tasks_pb2 import Task
from sparkloom_server.coordinator.catalog.sources import Base, admitted
from sparkloom_server.coordinator.jobs.kind import Services
from sparkloom_server.coordinator.tenancy import limits
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.namespace import FILES, Namespace
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.models.model_folder import ModelFolder
from sparkloom_server.store import codec
from sparkloom_server.store.store import StoredFile
from sparkloom_server.tasks.image_embedding import FEATURES
from sparkloom_server.tasks.labels import Labels
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.probe_classification import reads_images, task_around
from sparkloom_server.tasks.registry import embedder_of, kind_of
from sparkloom_server.tasks.saved_task import inheriting, read_saved
from sparkloom_server.tasks.student_input import chosen_inputs
from sparkloom_server.tasks.text.text_half import has_tokenizer

_FOR_TEXT, _FOR_IMAGES = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"


@dataclass(frozen=True)
class StudentBase:
    # In the caller's namespace. Its id depends only on its files' contents and its settings.
    embedder: ModelRecord
    images: bool
    # The places of the large model's inputs that the student reads.
    inputs: list[int]
    # If the source is a stored student.
    earlier: ModelRecord | None = None
    # If the source is a student at all. The file is in the caller's namespace, and a record must name it.
    probe: StoredFile | None = None
    labels: Labels | None = None


def open_student(
    services: Services,
    access: Access,
    source: ModelSource,
    types: Sequence[pa.DataType],
    sample: Sequence[pa.Array] = (),
) -> StudentBase:
    """`types` and `sample` are those of `chosen_inputs`."""
    limits.check_room(access.config, access.namespace)
    if source.WhichOneof("kind"):
        return _named(services, access, source, types, sample)
    default = _FOR_IMAGES if chosen_inputs(types, sample=sample)[0] else _FOR_TEXT
    try:
        return _named(services, access, ModelSource(hub={"id": default}), types, sample)
    except (NotAllowedError, NotFoundError, UnreachableError) as error:
        problem = f"The server cannot get {default}, on which a student is built by default. {error.problem}"
        raise type(error)(f"{problem} Or name another embedding model.", option="student") from None


def student_spec(embedder: ModelSpec, probe: StoredFile, labels: Labels, columns: list[str]) -> ModelSpec:
    """`columns` are the names of the inputs that the student reads."""
    # A probe has an output for each class, whatever the large model has.
    labels = replace(labels, one_output=False)
    files = {**embedder.files, PROBE_FILE: probe}
    return replace(embedder, task=task_around(embedder.task, columns), files=files, labels=labels)


def _named(
    services: Services,
    access: Access,
    source: ModelSource,
    types: Sequence[pa.DataType],
    sample: Sequence[pa.Array],
) -> StudentBase:
    namespace, store = access.namespace, access.namespace.store
    home, stored = access.model(source.stored) if source.HasField("stored") else (None, None)
    if stored:
        stored.require_weights("made a student")
    base = services.sources.open(access, source, weights=True)
    folder = ModelSpec(Task(), base.files).folder(store)
    earlier = stored.model_spec.task if stored else read_saved(folder).task
    bare = Task(image_embedding={}) if _sees(folder) else Task(embedding={})
    images, inputs = chosen_inputs(types, images=reads_images(bare), sample=sample)

    files = {name: file for name, file in base.files.items() if name not in (PROBE_FILE, TASK_FILE)}
    task = inheriting(bare, earlier)
    spec = admitted(access.config, store, Base(files, "", base.trust_remote_code), task)
    if embedder_of(earlier) or (stored and kind_of(earlier) == kind_of(bare)):
        # It was settled before, and what it leaves unsaid must stay so.
        spec = replace(spec, task=task)
    is_student = embedder_of(earlier) is not None or (not stored and PROBE_FILE in base.files)
    if not is_student:
        return StudentBase(_kept(namespace, spec, base.description), images, inputs)

    labels, probe = admitted(access.config, store, base, Task()).labels, base.files[PROBE_FILE]
    if home is not namespace:
        # Apart from the weights that were copied with it, which may be here already.
        probe = store.copy(probe, namespace.new_folder(FILES))
    embedder = _kept(namespace, spec, stored.base_model if stored and home is namespace else base.description)
    return StudentBase(embedder, images, inputs, stored, probe, labels)


def _sees(folder: ModelFolder) -> bool:
    if not {"config.json", "modules.json"} & set(folder.names):
        raise PlanError("A student is built on a model of transformers or sentence-transformers.")
    has_processor = "preprocessor_config.json" in folder.names
    return folder.config.get("model_type") in FEATURES or (has_processor and not has_tokenizer(folder))


def _kept(namespace: Namespace, spec: ModelSpec, description: str) -> ModelRecord:
    """A folder or a shared model is copied to a new place each time, so the id leaves the places out."""
    contents = {name: StoredFile("", file.size, file.sha256) for name, file in sorted(spec.files.items())}
    model_id = hashlib.sha256(codec.encode(replace(spec, files=contents))).hexdigest()[:32]
    with namespace.lock:
        if (known := namespace.models.get(model_id)) and not known.deleted_at:
            return known
        namespace.models.save(record := ModelRecord(model_id, "", 0, spec, description, time.time()))
    return record
