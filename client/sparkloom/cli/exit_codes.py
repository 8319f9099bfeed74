"""What a command's exit code tells a scheduler. A code keeps its meaning in every later release."""

from __future__ import annotations

from sparkloom_protos import errors

FAILED, INTERRUPTED, BROKEN_PIPE = 1, 130, 141
# An error takes the code of its nearest class here.
_CODES: dict[type, int] = {
    errors.PlanError: 2,
    errors.DataError: 3,
    errors.NotFoundError: 4,
    errors.NotAllowedError: 5,
    errors.UnreachableError: 6,
    errors.SetupError: 7,
    errors.JobCancelledError: 8,
    errors.TooManyFailedError: 9,
    errors.BusyError: 10,
    errors.NotBetterError: 11,
    # The server answers, but something behind it has failed, perhaps only for now.
    **dict.fromkeys((errors.EndpointError, errors.ExecutorLostError, errors.StoreError), 12),
    errors.CorruptFileError: FAILED,
    errors.BudgetError: 13,
    errors.WaitTimeoutError: 124,
}


def exit_code(error: Exception) -> int:
    return next((_CODES[kind] for kind in type(error).__mro__ if kind in _CODES), FAILED)
