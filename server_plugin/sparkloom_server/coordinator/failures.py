"""Errors that are the server's own fault."""

from __future__ import annotations

import logging
import uuid

from sparkloom_protos.errors import SparkloomError

log = logging.getLogger(__name__)

# Set once for the process. An error's own words may quote anything that the server holds.
quotes_errors = True


def unexpected(error: Exception) -> SparkloomError:
    """Logs the traceback, and gives the user a mark to find it by."""
    mark = uuid.uuid4().hex[:8]
    log.error("Unexpected error %s", mark, exc_info=error)
    words = f": {error}" if quotes_errors else ""
    return SparkloomError(
        f"The server hit an unexpected {type(error).__name__}{words}. See {mark} in its log."
    )
