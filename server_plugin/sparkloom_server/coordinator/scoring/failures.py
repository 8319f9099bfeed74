"""A scoring job's failed rows: where they are kept, and how many are too many."""

from __future__ import annotations

import math
from fractions import Fraction

import pyarrow as pa
from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.session import SparkSession

from sparkloom_protos.errors import DataError, NotFoundError, TooManyFailedError
from sparkloom_server.coordinator.scoring.files import frame_of
from sparkloom_server.coordinator.tenancy.job_parts import Scoring
from sparkloom_server.store.pieces import Piece
from sparkloom_server.store.store import Store

_SUFFIX = ".parquet"


def keep_failed_rows(store: Store, part: Scoring) -> None:
    """Gives those of the last commit a name that readers look for. It may be repeated after a crash."""
    pieces: list[Piece] = [piece for piece in part.moving if piece.failures and store.is_file(piece.failures)]
    for piece in pieces:
        store.move(piece.failures, f"{part.failures}/{piece.start:012}{_SUFFIX}")
    if pieces:
        store.make_durable(part.failures)


def failed_rows(
    session: SparkSession, store: Store, part: Scoring, schema: pa.Schema | None = None
) -> DataFrame:
    if not part.schema or (part.counts.get("failed_rows") and not part.failures):
        raise NotFoundError("The job's failed rows are no longer kept.")
    names = sorted(store.list(part.failures)) if part.failures else []
    paths = [f"{part.failures}/{name}" for name in names if name.endswith(_SUFFIX)]
    return frame_of(session, store, paths, schema or part.arrow_schema, 1)


def new_rows(part: Scoring) -> int:
    """A row that is known to be bad is tried every night, and must not fail a night that has little else."""
    return part.counts["rows"] - part.counts.get("retried_rows", 0)


def failures_left(part: Scoring) -> float:
    """How many more rows may fail. Below 0, too many have."""
    if (limit := part.max_failed) is None:
        return math.inf
    allowed = limit if limit >= 1 else math.floor(Fraction(str(limit)) * new_rows(part))
    return allowed - _newly_failed(part)


def require_few_failures(part: Scoring, job_id: str) -> None:
    if (left := failures_left(part)) < 0:
        failed, stopped = _newly_failed(part), part.committed < part.counts["rows"]
        raise TooManyFailedError(
            f"{failed:,} of the {new_rows(part):,} new row(s) failed, and max_failed allows "
            f"{failed + left:,.0f}. {f'The job stopped after {part.committed:,} rows. ' * stopped}"
            f"{f'Nothing was written to {part.to}. ' * (not part.claimed)}"
            f"One row's error: {part.error.rstrip('.')}.",
            remedy="allow_failed",
            value=job_id,
        )


def nothing_scored(part: Scoring) -> DataError | None:
    """The error of a job that has gone through all its rows in vain."""
    has_own_limit = part.holds_keys_once and part.max_failed is not None and not part.overwrite
    if part.has_predictions or has_own_limit or not new_rows(part):
        return None
    return DataError(
        f"None of the {part.counts['rows']:,} row(s) could be scored, so nothing was written to "
        f"{part.to}. One row's error: {part.error}"
    )


def _newly_failed(part: Scoring) -> int:
    return part.counts["failed_rows"] - part.counts.get("failed_again_rows", 0)
