"""From where a plan says a model is to its files in the owner's namespace."""

from __future__ import annotations

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from sparkloom_protos.errors import NotFoundError, PlanError
from sparkloom_protos.model_files import select_model_files
from sparkloom_protos.v1 import models_pb2, tasks_pb2
from sparkloom_protos.v1.training_pb2 import ModelOptions
from sparkloom_server.config import Config
from sparkloom_server.coordinator.catalog import hub
from sparkloom_server.coordinator.catalog.conversions import Conversions
from sparkloom_server.coordinator.catalog.outline import Outline
from sparkloom_server.coordinator.catalog.references import check_references
from sparkloom_server.coordinator.spark.stages import StageLauncher
from sparkloom_server.coordinator.tenancy import limits, policy
from sparkloom_server.coordinator.tenancy.access import Access
from sparkloom_server.coordinator.tenancy.namespace import FILES, Namespace
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.coordinator.tenancy.roots import Roots
from sparkloom_server.models.arithmetic import HALVES
from sparkloom_server.models.model_folder import MERGING_FILE, TOKENIZERS_MODEL_CONFIG
from sparkloom_server.store import codec
from sparkloom_server.store.progress import doing
from sparkloom_server.store.store import Files, Store
from sparkloom_server.tasks.model_spec import ModelSpec
from sparkloom_server.tasks.registry import embedder_of, infer_task
from sparkloom_server.tasks.saved_task import SavedTask, read_saved

# From a file's name to its content.
_Chunks = Callable[[str], Iterator[bytes]]
_TOKENIZER_FILE = re.compile(
    r"(tokenizer|vocab|merges|spiece|sentencepiece|special_tokens|added_tokens|chat_template)"
    r"|.*(\.spm|\.model|\.tiktoken|\.codes|vocab\.json)$"
)


@dataclass(frozen=True)
class Base:
    """A model to start from."""

    files: Files
    description: str
    trust_remote_code: bool = False
    # Of a stored model whose files alone do not say what it is.
    saved: SavedTask | None = None


class Sources:
    def __init__(self, config: Config, launcher: StageLauncher) -> None:
        self._config = config
        self.conversions = Conversions(config, launcher)

    def for_training(self, access: Access, source: models_pb2.ModelSource, options: ModelOptions) -> Base:
        base = self.open(access, source, weights=not options.from_scratch)
        if options.HasField("tokenizer"):
            base = self._with_tokenizer(access, base, options.tokenizer)
        check_references(self._config.for_tenant(access.tenant), access.namespace.store, base.files, options)
        return base

    def _with_tokenizer(self, access: Access, base: Base, source: models_pb2.ModelSource) -> Base:
        other = self.open(access, source, weights=False).files
        files = {name: file for name, file in base.files.items() if not _TOKENIZER_FILE.match(name)}
        files |= {name: file for name, file in other.items() if _TOKENIZER_FILE.match(name)}
        if "config.json" in other:
            files[TOKENIZERS_MODEL_CONFIG] = other["config.json"]
        return replace(base, files=files)

    def outline(self, access: Access, source: models_pb2.ModelSource, *, weights: bool) -> Outline:
        """Copies nothing."""
        code = source.trust_remote_code
        match source.WhichOneof("kind"):
            case "hub":
                return hub.outline(self._config, access.namespace, source.hub, weights=weights, code=code)
            case "stored":
                home, record = access.model(source.stored)
                record.require_weights("trained")
                return _as_merged(home.store, record.model_spec)
            case "folder_uri":
                sizes, chunks = self._list_folder(access, source.folder_uri, weights, code)
                return Outline.of(sizes, lambda name: b"".join(chunks(name)))
        return Outline({})

    def import_model(self, access: Access, request: models_pb2.ImportModel) -> ModelRecord:
        namespace, base = access.namespace, self.open(access, request.source, weights=True)
        model_spec = admitted(access.config, namespace.store, base, request.task)
        # The same files and task get the same id, so that workers' caches serve every script that asks.
        model_id = hashlib.sha256(codec.encode(model_spec)).hexdigest()[:32]
        known = namespace.models.get(model_id)
        if known and not known.deleted_at:
            return known
        record = ModelRecord(model_id, "", 0, model_spec, base.description, time.time())
        namespace.models.save(record)
        return record

    def open(self, access: Access, source: models_pb2.ModelSource, *, weights: bool) -> Base:
        namespace, trusted = access.namespace, source.trust_remote_code
        match source.WhichOneof("kind"):
            case "hub":
                fetched = hub.fetch(self._config, namespace, source.hub, weights=weights, code=trusted)
                return Base(fetched.files, f"{fetched.repository}@{fetched.commit}", trusted)
            case "stored":
                home, record = access.model(source.stored)
                record.require_weights("trained")
                model_spec = record.model_spec
                if model_spec.trust_remote_code:
                    policy.require_remote_code(self._config.for_tenant(access.tenant))
                name, files = record.title, self.conversions.weights(home, record)
                if home is not namespace:
                    files, name = self._copy_files(namespace, files), f"{home.owner}/{name}"
                saved = (
                    SavedTask(model_spec.task, model_spec.labels) if embedder_of(model_spec.task) else None
                )
                return Base(files, name, model_spec.trust_remote_code, saved)
            case "folder_uri":
                files = self._copy(namespace, *self._list_folder(access, source.folder_uri, weights, trusted))
                return Base(files, source.folder_uri, trusted)
        return Base({}, "")

    def _copy_files(self, namespace: Namespace, files: Files) -> Files:
        """What is built on a shared model must outlast its owner's wish to share it."""
        sizes = {name: file.size for name, file in files.items()}
        return self._copy(namespace, sizes, lambda name: namespace.store.stream(files[name]))

    def _copy(self, namespace: Namespace, sizes: dict[str, int], chunks: _Chunks) -> Files:
        contents, target = {name: chunks(name) for name in sizes}, namespace.new_folder(FILES)
        limits.check_room(self._config, namespace, sum(sizes.values()))
        with doing("copying the model", sum(sizes.values())) as progress:
            return {
                name: namespace.store.put(target, progress.counted(each)) for name, each in contents.items()
            }

    def _list_folder(
        self, access: Access, given_uri: str, weights: bool, code: bool
    ) -> tuple[dict[str, int], _Chunks]:
        roots = Roots(access.config)
        folder = Store(uri := roots.readable_uri(given_uri))
        entries = folder.list("", recursive=True)
        if not entries:
            raise NotFoundError(f"The driver finds no files in {folder.shown}.")

        def chunks(name: str) -> Iterator[bytes]:
            if folder.is_local:
                # A link may lead out of the allowed root.
                roots.readable_uri(f"{uri}/{name}")
            return folder.chunks(name)

        names = select_model_files(entries, lambda name: b"".join(chunks(name)), weights=weights, code=code)
        sizes = {name: entries[name].size or 0 for name in names}
        limits.check_model(self._config, sum(sizes.values()))
        return sizes, chunks


def _as_merged(store: Store, model_spec: ModelSpec) -> Outline:
    """An adapter may have to be merged into wider weights than its base has."""
    outline, folder = Outline.in_store(store, model_spec.files), model_spec.folder(store)
    on_16_bits = folder.has_adapter and (MERGING_FILE in folder.names or folder.named_type in HALVES)
    if not on_16_bits or folder.merging_precision != "fp32":
        return outline
    sizes = {name: 2 * size for name, size in outline.sizes.items()}
    return replace(outline, sizes=sizes, config=json.dumps({**folder.config, "dtype": "float32"}).encode())


def admitted(config: Config, store: Store, base: Base, given: tasks_pb2.Task) -> ModelSpec:
    """`as_it_is`, for files that a tenant brings. `config` is that tenant's."""
    check_references(config, store, base.files)
    policy.check_model_config(config, ModelSpec(given, base.files).folder(store).config)
    return as_it_is(store, base, given)


def as_it_is(store: Store, base: Base, given: tasks_pb2.Task) -> ModelSpec:
    """The model_spec of a model that is used without training."""
    model_spec = ModelSpec(given, base.files, trust_remote_code=base.trust_remote_code)
    folder = model_spec.folder(store)
    saved = base.saved or read_saved(folder)
    message = saved.task_for(given)
    if message.WhichOneof("kind") is None:
        message = infer_task(folder.config, folder.names, folder.read_json)
    model_spec = replace(model_spec, task=message, labels=saved.labels_for(message))
    task = model_spec.plan(store)
    if not {"config.json", "modules.json"} & base.files.keys() and task.has_base_model:
        raise PlanError("The model has no config.json. Save it with save_pretrained.")
    task.settle_pretrained()
    return replace(model_spec, task=model_spec.settled_by(task), labels=model_spec.labels or task.labels)
