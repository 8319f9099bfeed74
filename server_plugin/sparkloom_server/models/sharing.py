"""What the models of one base have in common, held once in a process for as long as any of them is loaded.

Each has its own modules around the same parameters, so there is nothing to switch, and a load that fails
leaves nothing behind.
"""

from __future__ import annotations

import copy
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
from tokenizers.models import WordPiece

T = TypeVar("T")

_parameters = WeakValueDictionary[Hashable, torch.nn.Parameter]()
_parts = WeakValueDictionary[Hashable, Any]()
# It rescales its weights in place when it first predicts.
CHANGE_THEIR_WEIGHTS = ("rwkv",)


class Sharing:
    """One model's way to them. Only for a model that never trains."""

    def __init__(self, base: Hashable, tenant: str, digests: dict[str, str]) -> None:
        """`base` names the weights, their type and device, and who may use them. `digests` are its files'."""
        self.base = base
        self._tenant = tenant
        self._digests = digests
        self._held: list[Any] = []
        # Whether the model is an adapter that has no weights of its base for itself.
        self.is_light = False

    def part(self, key: Hashable, unread: tuple[str, ...], load: Callable[[], T]) -> T:
        """What `load` makes of all files but those whose names begin as in `unread`.

        Never another tenant's, even on a public base: a quick load would confirm a guess at its settings.
        """
        read = frozenset(each for each in self._digests.items() if not each[0].startswith(unread))
        if (found := _parts.get(key := (self.base, self._tenant, read, key))) is None:
            found = _parts[key] = load()
        self._held.append(found)
        return found

    def let_go(self) -> None:
        """Of the parts that it keeps only so that the next adapter loads sooner."""
        self._held.clear()

    def share_parameters(self, model: Any, new: set[str]) -> None:
        """Has it use the equal ones that are already held, and offers the others. Not those in `new`."""
        chosen: dict[torch.nn.Parameter, torch.nn.Parameter] = {}
        for name, own in list(model.named_parameters(remove_duplicate=False)):
            if name in new:
                continue
            if own not in chosen:
                key = (self.base, name.removeprefix(f"{model.base_model_prefix}."))
                held = _parameters.setdefault(key, own)
                # A config can change how the same files are read.
                is_equal = held is own or (held.dtype == own.dtype and own.to(held.device).equal(held))
                chosen[own] = held if is_equal else own
            path, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(path), own_name, chosen[own])

    def share_vocabulary(self, tokenizer: Any) -> None:
        """Nearly all of a tokenizer's memory. It has been loaded by now, so no time tells who else has it."""
        if not tokenizer.is_fast:
            return
        own = tokenizer.backend_tokenizer
        # Its cache of words would hold one tenant's for the next, and saves little.
        if hasattr(own.model, "_resize_cache"):
            own.model._resize_cache(0)
        elif not isinstance(own.model, WordPiece):
            return
        key = (self.base, hashlib.sha256(own.model.__getstate__()).digest())
        other, _parts[key] = _parts.get(key, tokenizer), tokenizer
        own.model = other.backend_tokenizer.model
        # transformers keeps the lists that it made the model of.
        for name in ("_vocab", "_vocab_scores", "_merges"):
            if name in vars(other) and vars(other)[name] == vars(tokenizer).get(name):
                vars(tokenizer)[name] = vars(other)[name]


def around_same_parameters(model: torch.nn.Module) -> Any:
    """A copy of all else: its modules, buffers and config."""
    known: dict[int, Any] = {id(each): each for each in model.parameters()}
    # A module has a dozen empty tables of hooks, on which deepcopy would spend half of its time.
    tables = (each for module in model.modules() for each in vars(module).values())
    known |= {id(each): type(each)() for each in tables if type(each) in (OrderedDict, set) and not each}
    return copy.deepcopy(model, known)
