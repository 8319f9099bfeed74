"""What a cascade's user must hear although the promise is kept."""

from __future__ import annotations

import json
from collections.abc import Iterator

from sparkloom_protos.v1.cascades_pb2 import CascadeReport, ClassAgreement

# A class fares badly if its rows disagree so many times as often as the table's may.
_WORSE = 3
_MOST_NAMED = 5
_REMEDY = "To protect a class, ask for its recall."


def warnings_of(report: CascadeReport) -> Iterator[str]:
    if not report.spared_rows:
        return
    open_ones = [each for each in report.classes if not each.HasField("promised")]
    seen = sorted((each for each in open_ones if each.HasField("agreement")), key=lambda each: each.agreement)
    least = max(0.5, 1 - _WORSE * (1 - report.agreement))
    if poor := [each for each in seen if each.agreement < least]:
        names = _listed([f"{_name(each)} ({each.agreement:.0%})" for each in poor])
        yield f"By the sample, the student agrees with the large model less often on {names}. {_REMEDY}"
    if rare := [each for each in seen if each.at_least < 0.5 and each not in poor]:
        names = _listed(list(map(_name, rare)))
        yield f"The sample is too small to rule out that most rows of {names} got another class. {_REMEDY}"
    if unseen := [each for each in open_ones if not each.HasField("agreement")]:
        names = _listed(list(map(_name, unseen)))
        yield f"The large model never answered {names}, so the student would miss any such row. {_REMEDY}"


def _name(each: ClassAgreement) -> str:
    return f"{json.loads(each.label)!r:.60}"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
