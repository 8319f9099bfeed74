"""Checking, where a shared model runs, that its owner still shares it.

Spark keeps a planned model in DataFrames, views, functions and streams, and runs it without asking the
coordinator again. Opening this does not import torch.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from sparkloom_protos.errors import NotFoundError
from sparkloom_protos.rules import EVERY_TENANT
from sparkloom_server.config import Config
from sparkloom_server.executor.environment import Environment
from sparkloom_server.store.layout import MODELS, owner_folder


def is_shared(shared_with: Collection[str], tenant: str) -> bool:
    return tenant in shared_with or EVERY_TENANT in shared_with


def not_shared(owner: str, model: str) -> NotFoundError:
    return NotFoundError(f"{owner!r} does not share {model} with you, or has removed it.")


@dataclass(frozen=True)
class _Terms:
    """The part of a model's record that says who may run it."""

    shared_with: list[str] = field(default_factory=list)
    deleted_at: float | None = None


@dataclass(frozen=True)
class Loan:
    environment: Environment
    owner: str
    model_id: str
    title: str
    borrower: str
    to_admin: bool

    def check(self) -> None:
        self.environment.check()
        path = f"{owner_folder(self.owner)}/{MODELS}/{self.model_id}.json"
        terms = self.environment.store.read_json(path, _Terms)
        if (
            not terms
            or terms.deleted_at
            or not (self.to_admin or is_shared(terms.shared_with, self.borrower))
        ):
            raise not_shared(self.owner, self.title)


def loan_of(config: Config, environment: Environment, tenant: str, model_id: str, title: str) -> Loan | None:
    """None for the tenant's own model. Another's id follows its owner's name and a slash."""
    owner, slash, own_id = model_id.rpartition("/")
    return Loan(environment, owner, own_id, title, tenant, config.is_admin(tenant)) if slash else None
