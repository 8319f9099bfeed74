"""A cascade's last step: a scoring step whose predictions have all been made."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from sparkloom_server.cascade.merging import Merge
from sparkloom_server.cascade.state import RANKING
from sparkloom_server.coordinator.cascade.distilling import planner_of
from sparkloom_server.coordinator.scoring.runner import Run, ScoringStep
from sparkloom_server.coordinator.tenancy.job_parts import Distilling
from sparkloom_server.inference.scoring import ScoreRows
from sparkloom_server.store.pieces import Range


class MergingStep(ScoringStep):
    activity, reader = "writing the answers", "the student or the large model, whichever answered"

    def run_workers(self, work: ScoreRows, shares: list[list[Range]], run: Run) -> None:
        [first], planner = self.job.record.parts_of(Distilling), planner_of(self.job)
        verdicts = planner.ledger(replace(first.state, phase=RANKING))
        merge = Merge(planner.answers, verdicts, first.student, first.state.most_risk, planner.classes.type)
        run([partial(merge, work, ranges) for ranges in shares])
