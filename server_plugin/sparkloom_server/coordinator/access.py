"""Which jobs and models a tenant may reach. What they may not is refused as if it did not exist."""

from __future__ import annotations

from sparkloom_protos.errors import NotAllowedError, NotFoundError, suggest
from sparkloom_protos.rules import EVERY_TENANT
from sparkloom_protos.v1.models_pb2 import ModelInfo, ModelName, ModelRef
from sparkloom_server.coordinator.context import Context
from sparkloom_server.coordinator.records import ModelRecord
from sparkloom_server.coordinator.space import NO_SUCH_MODEL, Space


class Access:
    def __init__(self, context: Context, tenant: str) -> None:
        self._spaces = context.spaces
        self.tenant = tenant
        self.is_admin = context.config.is_admin(tenant)
        self.space = context.spaces.of(tenant)

    def model(self, reference: ModelRef) -> tuple[Space, ModelRecord]:
        """To use, download or train further."""
        space = self._space_of(reference)
        if space is self.space:
            return space, space.model(reference.id, even_deleted=True)
        for record in space.models.readable() if space else ():
            if space and record.id == reference.id and self._may_read(record):
                return space, record
        raise NotFoundError(NO_SUCH_MODEL)

    def own_model(self, reference: ModelRef) -> ModelRecord:
        """To change."""
        space, record = self.model(reference)
        if space is not self.space:
            raise NotAllowedError(f"The model belongs to {space.owner!r}, and you may only read it.")
        return record

    def named_model(self, wanted: ModelName) -> ModelInfo:
        space, name = self._space_of(wanted), wanted.name
        named = self._named_in(space) if space else []
        versions = {record.version: record for record in named if record.name == name}
        if not versions or not space:
            whose = (
                "You have no model" if space is self.space else f"{wanted.owner!r} shares no model with you"
            )
            raise NotFoundError(f"{whose} named {name!r}. {suggest(name, (each.name for each in named))}")
        version = wanted.version if wanted.HasField("version") else max(versions)
        if version not in versions:
            raise NotFoundError(f"{name!r} has no version {version}; it has {', '.join(map(str, versions))}.")
        return self._describe(space, versions[version])

    def models(self, *, all_tenants: bool) -> list[ModelInfo]:
        spaces = self._spaces.loaded() if all_tenants else [self.space]
        spaces.sort(key=lambda space: (space is not self.space, space.owner))
        return [self._describe(space, record) for space in spaces for record in self._named_in(space)]

    def _space_of(self, reference: ModelRef | ModelName) -> Space | None:
        return self._spaces.find(reference.owner) if reference.HasField("owner") else self.space

    def _named_in(self, space: Space) -> list[ModelRecord]:
        if space is self.space:
            return space.named_models()
        # Not `every`, whose complaint about a corrupt record is for the owner alone.
        readable = filter(self._may_read, space.models.readable())
        return sorted(readable, key=lambda record: (record.name, record.version))

    def _may_read(self, record: ModelRecord) -> bool:
        """A model with no name is a copy from the hub, perhaps gated, and stays with whoever fetched it."""
        allowed = self.is_admin or self.tenant in record.shared_with or EVERY_TENANT in record.shared_with
        return allowed and bool(record.name) and not record.deleted_at

    def _describe(self, space: Space, record: ModelRecord) -> ModelInfo:
        info = space.describe(record)
        if space is not self.space and not self.is_admin:
            info.ClearField("shared_with")
        return info
