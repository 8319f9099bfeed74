"""Which jobs and models a tenant may reach. What they may not is refused as if it did not exist."""

from __future__ import annotations

from msgspec.structs import replace

from sparkloom_protos.errors import NotAllowedError, NotFoundError, suggest
from sparkloom_protos.rules import EVERY_TENANT
from sparkloom_protos.v1.models_pb2 import ModelInfo, ModelName, ModelRef
from sparkloom_server.config import Config
from sparkloom_server.coordinator.tenancy.namespace import NO_SUCH_MODEL, Namespace, Namespaces
from sparkloom_server.coordinator.tenancy.records import ModelRecord, alias_id


class Access:
    def __init__(self, config: Config, namespaces: Namespaces, tenant: str) -> None:
        self._namespaces = namespaces
        self.tenant = tenant
        self.is_admin = config.is_admin(tenant)
        self.namespace = namespaces.of(tenant)

    def model(self, reference: ModelRef) -> tuple[Namespace, ModelRecord]:
        """To use, download or train further."""
        namespace = self._namespace_of(reference)
        if namespace is self.namespace:
            return namespace, namespace.model(reference.id, even_deleted=True)
        for record in namespace.models.readable() if namespace else ():
            if namespace and record.id == reference.id and self._may_read(record):
                return namespace, record
        raise NotFoundError(NO_SUCH_MODEL, remedy="list_models")

    def usable_model(self, reference: ModelRef) -> ModelRecord:
        """To run. Workers keep models by id, and another tenant's may equal one of the caller's."""
        namespace, record = self.model(reference)
        return record if namespace is self.namespace else replace(record, id=f"{namespace.owner}/{record.id}")

    def own_model(self, reference: ModelRef) -> ModelRecord:
        """To change."""
        namespace, record = self.model(reference)
        if namespace is not self.namespace:
            raise NotAllowedError(f"The model belongs to {namespace.owner!r}, and you may only read it.")
        return record

    def named_model(self, wanted: ModelName) -> ModelInfo:
        namespace, name = self._namespace_of(wanted), wanted.name
        named = self._named_in(namespace) if namespace else []
        versions = {record.version: record for record in named if record.name == name}
        if not versions or not namespace:
            whose = (
                "You have no model"
                if namespace is self.namespace
                else f"{wanted.owner!r} shares no model with you"
            )
            raise NotFoundError(f"{whose} named {name!r}. {suggest(name, (each.name for each in named))}")
        if wanted.HasField("alias"):
            alias = namespace.aliases.get(alias_id(name, wanted.alias))
            for record in versions.values():
                if alias and record.id == alias.model_id:
                    return self._describe(namespace, record)
            visible = {record.id for record in versions.values()}
            known = (each.alias for each in namespace.aliases.readable() if each.model_id in visible)
            raise NotFoundError(f"{name!r} has no alias {wanted.alias!r}. {suggest(wanted.alias, known)}")
        version = wanted.version if wanted.HasField("version") else max(versions)
        if version not in versions:
            raise NotFoundError(f"{name!r} has no version {version}; it has {', '.join(map(str, versions))}.")
        return self._describe(namespace, versions[version])

    def models(self, *, all_tenants: bool) -> list[ModelInfo]:
        namespaces = self._namespaces.loaded() if all_tenants else [self.namespace]
        namespaces.sort(key=lambda namespace: (namespace is not self.namespace, namespace.owner))
        return [
            self._describe(namespace, record)
            for namespace in namespaces
            for record in self._named_in(namespace)
        ]

    def _namespace_of(self, reference: ModelRef | ModelName) -> Namespace | None:
        return self._namespaces.find(reference.owner) if reference.HasField("owner") else self.namespace

    def _named_in(self, namespace: Namespace) -> list[ModelRecord]:
        if namespace is self.namespace:
            return namespace.named_models()
        # Not `every`, whose complaint about a corrupt record is for the owner alone.
        readable = filter(self._may_read, namespace.models.readable())
        return sorted(readable, key=lambda record: (record.name, record.version))

    def _may_read(self, record: ModelRecord) -> bool:
        """A model with no name is a copy from the hub, perhaps gated, and stays with whoever fetched it."""
        allowed = self.is_admin or self.tenant in record.shared_with or EVERY_TENANT in record.shared_with
        return allowed and bool(record.name) and not record.deleted_at

    def _describe(self, namespace: Namespace, record: ModelRecord) -> ModelInfo:
        info = namespace.describe(record)
        if namespace is not self.namespace and not self.is_admin:
            info.ClearField("shared_with")
        return info
