"""Which jobs and models a tenant may reach. What they may not is refused as if it did not exist."""

from __future__ import annotations

from msgspec.structs import replace

from sparkloom_protos.errors import NotAllowedError, NotFoundError, suggest
from sparkloom_protos.rules import EVERY_TENANT
from sparkloom_protos.v1.models_pb2 import ModelInfo, ModelName, ModelRef
from sparkloom_server.config import Config
from sparkloom_server.coordinator.tenancy.endpoints import with_current_endpoint
from sparkloom_server.coordinator.tenancy.identity import Caller
from sparkloom_server.coordinator.tenancy.namespace import Namespace, Namespaces
from sparkloom_server.coordinator.tenancy.records import AliasRecord, FunctionRecord, ModelRecord, alias_id
from sparkloom_server.inference.loans import is_shared, not_shared

_MOST_NAMED = 20


class Access:
    def __init__(self, config: Config, namespaces: Namespaces, caller: Caller) -> None:
        self._namespaces, self._operators = namespaces, config
        self.tenant, self.person = caller.user, caller.person or caller.user
        self.is_admin = config.is_admin(self.tenant)
        self.config = caller.own_config(config)
        self.namespace = namespaces.of(self.tenant)
        # What the request reached only because an admin made it, for the audit log.
        self.as_admin: dict[str, str] = {}

    def namespaces(self, what: str, *, all_tenants: bool) -> list[Namespace]:
        """Those to list `what` of, the caller's first."""
        if not all_tenants:
            return [self.namespace]
        if not self.is_admin:
            raise NotAllowedError(f"Only an admin may list all tenants' {what}.")
        return self._every_namespace()

    def namespace_on_call(self, wanted: ModelName) -> Namespace:
        """Where an alias is rolled back, which an admin may do for anyone."""
        if (namespace := self._namespace_of(wanted)) is self.namespace:
            return namespace
        if not self.is_admin:
            raise NotAllowedError("Only a model's owner, or an admin, can roll its aliases back.")
        if namespace is None:
            raise NotFoundError(f"The tenant {wanted.owner!r} has nothing on this server.")
        return namespace

    def model(self, reference: ModelRef) -> tuple[Namespace, ModelRecord]:
        """To use, download or train further."""
        namespace = self._namespace_of(reference)
        if namespace is self.namespace:
            return namespace, namespace.model(reference.id, even_deleted=True)
        for record in namespace.models.by("id").get(reference.id, ()) if namespace else ():
            if namespace and self._may_read(record):
                if not is_shared(record.shared_with, self.tenant):
                    self.as_admin |= {"owner": namespace.owner, "model": record.id}
                return namespace, record
        raise not_shared(reference.owner, "that model")

    def usable_model(self, reference: ModelRef) -> ModelRecord:
        """To run. Workers keep models by id, and another tenant's may equal one of the caller's."""
        namespace, record = self.model(reference)
        if namespace is not self.namespace:
            return replace(record, id=f"{namespace.owner}/{record.id}")
        return replace(
            record, model_spec=with_current_endpoint(self._operators, self.tenant, record.model_spec)
        )

    def own_model(self, reference: ModelRef) -> ModelRecord:
        """To change."""
        namespace, record = self.model(reference)
        if namespace is not self.namespace:
            raise NotAllowedError(f"The model belongs to {namespace.owner!r}, and you may only read it.")
        return record

    def target_of(self, function: FunctionRecord) -> tuple[ModelRef, str]:
        """The model that it stands for now, and its name for that. This checks no right."""
        owner, slash, key = (function.alias_id or function.model_id).rpartition("/")
        reference, found = ModelRef(id=key, owner=owner if slash else None), None
        if namespace := self._namespace_of(reference):
            found = (namespace.aliases if function.alias_id else namespace.models).get(key)
        if isinstance(found, AliasRecord):
            reference.id = found.model_id
        return reference, f"{owner}{slash}{found.title if found else key}"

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
                    return self.describe(ModelRef(id=record.id, owner=namespace.owner))
            visible = {record.id for record in versions.values()}
            known = (each.alias for each in namespace.aliases.readable() if each.model_id in visible)
            raise NotFoundError(f"{name!r} has no alias {wanted.alias!r}. {suggest(wanted.alias, known)}")
        version = wanted.version if wanted.HasField("version") else max(versions)
        if version not in versions:
            known_versions = ["..."] * (len(versions) > _MOST_NAMED) + list(map(str, versions))[-_MOST_NAMED:]
            raise NotFoundError(f"{name!r} has no version {version}; it has {', '.join(known_versions)}.")
        return self.describe(ModelRef(id=versions[version].id, owner=namespace.owner))

    def models(self, *, all_tenants: bool) -> dict[Namespace, list[ModelRecord]]:
        """The stored versions that the caller may read, by name and version."""
        namespaces = self._every_namespace() if all_tenants else [self.namespace]
        return {namespace: self._named_in(namespace) for namespace in namespaces}

    def describe(self, reference: ModelRef) -> ModelInfo:
        return self.describe_in(*self.model(reference))

    def describe_in(self, namespace: Namespace, record: ModelRecord) -> ModelInfo:
        """For a record that the caller is known to have a right to."""
        info = namespace.describe(record)
        if namespace is not self.namespace and not self.is_admin:
            info.ClearField("shared_with")
        self.add_parent(info, record)
        return info

    def add_parent(self, info: ModelInfo, record: ModelRecord) -> None:
        owner, title = record.parent or ("", "")
        home = self._namespaces.find(owner) if title else None
        for parent in home.models.by("title").get(title, ()) if home else ():
            is_own = home is self.namespace
            if (parent.name and not parent.deleted_at) if is_own else self._may_read(parent):
                name = ModelName(name=parent.name, version=parent.version, owner=None if is_own else owner)
                info.parent.CopyFrom(name)

    def _every_namespace(self) -> list[Namespace]:
        if self.is_admin:
            self.as_admin["owner"] = EVERY_TENANT
        return sorted(self._namespaces.loaded(), key=lambda each: (each is not self.namespace, each.owner))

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
        allowed = self.is_admin or is_shared(record.shared_with, self.tenant)
        return allowed and bool(record.name) and not record.deleted_at
