"""From 4.1, Spark pastes a parameter's value into the text, and parses that. It must stay a value there."""

from __future__ import annotations

import re

from sparkloom_server.coordinator.confinement.nodes import Node
from sparkloom_server.coordinator.confinement.sql.tokens import UncheckableError, crowded_markers

_COLLECTIONS = ("array", "map", "map_from_arrays")
# Their fields have names, which are pasted in too.
_WITH_NAMES = ("Struct", "UDT", "Unparsed")
# The parser counts characters, and Java counts each of these twice.
_WIDE = re.compile("[\U00010000-\U0010ffff]")


def check_parameters(text: str, node: Node) -> bool:
    """Whether the message has any."""
    named = {**node.args, **node.named_arguments}
    waiting = [*named.values(), *node.pos_args, *node.pos_arguments]
    if not waiting:
        return False
    while waiting:
        value = waiting.pop()
        is_computed = value.descriptor.name == "Expression" and not (
            "literal" in value.present or value.unresolved_function.function_name in _COLLECTIONS
        )
        if is_computed or value.descriptor.name in _WITH_NAMES:
            raise UncheckableError("A parameter that is no plain value, array or map")
        waiting += value.children()
    if _WIDE.search(text):
        raise UncheckableError("SQL with both parameters and a character such as an emoji", "Pass it as one.")
    # With -1 for its value, `-?` starts a comment.
    if crowded_markers(text, set(map(str.lower, named))):
        raise UncheckableError("A parameter that touches a sign, a word or a quote", "Put spaces around it.")
    return True
