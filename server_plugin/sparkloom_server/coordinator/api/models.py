"""The commands and queries about stored models."""

from __future__ import annotations

from collections.abc import Sequence

from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import models_pb2
from sparkloom_protos.v1.service_pb2 import Nothing, Reply
from sparkloom_server.config import GB
from sparkloom_server.coordinator.api.envelopes import Request
from sparkloom_server.coordinator.api.paging import Key, page_of
from sparkloom_server.coordinator.catalog import transfers
from sparkloom_server.coordinator.catalog.sources import Sources
from sparkloom_server.coordinator.tenancy import limits
from sparkloom_server.coordinator.tenancy.namespace import Namespace
from sparkloom_server.coordinator.tenancy.records import ModelRecord
from sparkloom_server.tasks.registry import kind_of


class ModelHandlers:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources

    def import_model(self, request: Request, wanted: models_pb2.ImportModel) -> Reply:
        limits.check_room(request.access.config, request.access.namespace)
        return _made(request, self._sources.import_model(request.access, wanted))

    def delete_model(self, request: Request, reference: models_pb2.ModelRef) -> None:
        request.subject = {"model": reference.id}
        record = request.access.own_model(reference)
        request.subject |= _subject(request.access.namespace, record)
        record.require_weights("deleted")
        request.access.namespace.delete_model(record.id)

    def share_model(self, request: Request, share: models_pb2.ShareModel) -> Reply:
        request.subject = {"model": share.model.id, "with": share.tenant, "withdraw": share.withdraw}
        if not share.tenant:
            raise PlanError("Name the tenant to share the model with.")
        record = request.access.own_model(share.model)
        return _made(
            request, request.access.namespace.share_model(record.id, share.tenant, withdraw=share.withdraw)
        )

    def export_model(self, request: Request, export: models_pb2.ExportModel) -> Reply:
        request.subject = {"model": export.model.id}
        namespace, record = request.access.model(export.model)
        request.subject |= _subject(namespace, record)
        record.require_weights("downloaded")
        return Reply(files=transfers.export(self._sources.conversions, namespace, record, export))

    def upload_chunk(self, request: Request, chunk: models_pb2.UploadChunk) -> None:
        transfers.receive_chunk(request.access.config, request.access.namespace, chunk)

    def upload(self, request: Request, upload: models_pb2.UploadRef) -> Reply:
        return Reply(chunks=transfers.arrived_chunks(request.access.namespace, upload))

    def finish_upload(self, request: Request, upload: models_pb2.FinishUpload) -> Reply:
        access = request.access
        return _made(request, transfers.finish_upload(access.config, access.namespace, upload))

    def model(self, request: Request, wanted: models_pb2.ModelName) -> Reply:
        return Reply(model=request.access.named_model(wanted))

    def models(self, request: Request, listing: models_pb2.ModelListing) -> Reply:
        access, parent = request.access, None
        if listing.HasField("parent"):
            home, record = access.model(listing.parent)
            parent = (home.owner, record.title)
        families: dict[tuple[Namespace, str], list[ModelRecord]] = {}
        for namespace, records in access.models(all_tenants=listing.all_tenants).items():
            if not listing.HasField("owner") or namespace.owner == listing.owner:
                for record in records:
                    families.setdefault((namespace, record.name), []).append(record)
        text = listing.search.strip().casefold()
        found = (
            (namespace, record)
            for (namespace, name), versions in families.items()
            if not listing.HasField("name") or name == listing.name
            for record in (versions[-1:] if listing.latest else versions)
            if (not parent or record.parent == parent) and (not text or _mentions(record, text))
        )

        def key(entry: tuple[Namespace, ModelRecord]) -> Key:
            namespace, record = entry
            # A name keeps its place when it gets a new latest version.
            version = 0 if listing.latest else -record.version if listing.newest_first else record.version
            return int(namespace is not access.namespace), namespace.owner, record.name, version

        shown, page = page_of(found, key, listing)
        listed = models_pb2.ModelList(models=[access.describe_in(*entry) for entry in shown], page=page)
        for namespace, record in shown if listing.latest else ():
            listed.families.append(_family(namespace, families[namespace, record.name]))
        return Reply(models=listed)

    def storage(self, request: Request, _: Nothing) -> Reply:
        storage = request.access.namespace.storage()
        storage.quota_bytes = round(request.access.config.max_stored_gb * GB)
        return Reply(storage=storage)

    def read_file(self, request: Request, wanted: models_pb2.ReadFile) -> Reply:
        return Reply(chunk=transfers.read_chunk(*request.access.model(wanted.model), wanted))


def _mentions(record: ModelRecord, text: str) -> bool:
    task = kind_of(record.model_spec.task)
    return text in "\0".join((record.name, task, task.replace("_", "-"), record.base_model)).casefold()


def _family(namespace: Namespace, versions: Sequence[ModelRecord]) -> models_pb2.ModelFamily:
    aliases = namespace.aliases.by("model_id")
    # Adapters share their base's files.
    sizes = {file.path: file.size for each in versions for file in each.model_spec.files.values()}
    return models_pb2.ModelFamily(
        versions=len(versions),
        size_bytes=sum(sizes.values()),
        aliases={alias.alias: each.version for each in versions for alias in aliases.get(each.id, ())},
    )


def _subject(namespace: Namespace, record: ModelRecord) -> dict[str, object]:
    return {"model": record.id, "name": record.title, "owner": namespace.owner}


def _made(request: Request, record: ModelRecord) -> Reply:
    request.subject |= _subject(request.access.namespace, record)
    return Reply(model=request.access.describe_in(request.access.namespace, record))
