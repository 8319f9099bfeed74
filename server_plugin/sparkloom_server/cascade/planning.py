"""The task that reads a cascade's ledgers, and says which rows a model must go through next."""

from __future__ import annotations

import math
import posixpath
import uuid
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy

from sparkloom_protos.v1.cascades_pb2 import CascadeReport
from sparkloom_server.cascade.certificate import FAILED, UNASKED, Promise, Trial, certify
from sparkloom_server.cascade.classes import Classes
from sparkloom_server.cascade.learning import POOL_ROWS, Pool, Student, falls_short, learn
from sparkloom_server.cascade.ledgers import ROW, Ledger
from sparkloom_server.cascade.report import findings
from sparkloom_server.cascade.state import (
    CERTIFIED,
    DEFERRING,
    EMBEDDING,
    RANKING,
    SAMPLING,
    TEACHING,
    State,
    StudentFiles,
)
from sparkloom_server.cascade.verdicts import GUESS, RISK, Judge, vectors_of
from sparkloom_server.executor.channel import Channel
from sparkloom_server.inference.scoring import OUTPUT_COLUMN
from sparkloom_server.store.store import Store, StoredFile
from sparkloom_server.store.tables import StoredTable, TableReader, put_block, put_table
from sparkloom_server.tasks.heads.probe import Probe

_BLOCK_ROWS, _LONGEST_REASON = 1 << 20, 1000
# Before any row has failed, the large model is taken to fail on one in so many.
_ROWS_A_FAILURE = 500
_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Planner:
    store: Store
    # The snapshot's.
    folder: str
    rows: int
    promise: Promise
    classes: Classes
    earlier: StudentFiles | None
    seed: int

    @property
    def answers(self) -> Ledger:
        return Ledger(self.store, f"{self.folder}/answers")

    def ledger(self, state: State) -> Ledger:
        """The one that its phase fills."""
        name = {EMBEDDING: "vectors", RANKING: state.verdicts}.get(state.phase)
        return self.answers if name is None else Ledger(self.store, f"{self.folder}/{name}")

    def judge(self, state: State) -> Judge:
        assert state.student
        return Judge(self.store, state.student.probe, state.outlooks[-1], self.classes)

    def __call__(self, state: State, channel: Channel) -> State:
        """The next state that has rows to go through, or else the last."""
        wanted = self._numbers(state.wanted)
        while not len(missing := self._missing(state, wanted)) and state.phase != CERTIFIED:
            state, wanted = self._next(state)
        return self._counted(replace(state, wanted=self._put_numbers(missing)), len(missing))

    def _next(self, state: State) -> tuple[State, np.ndarray]:
        if not state.phase:
            return replace(state, phase=EMBEDDING), self._pool
        if state.phase in (EMBEDDING, TEACHING):
            return self._learn(state)
        return self._draw(state) if state.phase == RANKING else self._certify(state)

    def _learn(self, state: State) -> tuple[State, np.ndarray]:
        answers, earlier = self._answers[0], self.earlier and self._read_student(self.earlier)
        rows, embedded = self._vectors()
        readable, vectors = vectors_of(embedded)
        pool = Pool(vectors, answers[rows[readable]], len(self.classes.labels), self.rows)
        if not len(vectors):
            return replace(state, phase=RANKING), _NONE
        lesson = learn(pool, self.promise, earlier or None, state.outlooks, self._seeds[1])
        state = self._counted(replace(state, phase=TEACHING, outlooks=[*state.outlooks, lesson.outlook]), 0)
        if len(lesson.ask):
            return state, np.sort(rows[readable][lesson.ask])
        files = (
            self.earlier
            if lesson.student is earlier
            else lesson.student and self._put_student(lesson.student)
        )
        # Often more than is left, since most of these rows were hard ones.
        share = (2 * np.sum(answers == FAILED) + 1) / (np.sum(answers != UNASKED) + _ROWS_A_FAILURE)
        state = replace(
            state, phase=RANKING, student=files or None, reserve=math.ceil(min(1, share) * self.rows)
        )
        if not (files and lesson.outlook.rate):
            return state, _NONE
        state = replace(state, verdicts=f"verdicts-{uuid.uuid4().hex}")
        judge, ledger = self.judge(state), self.ledger(state)
        # The rows that it was taught on are not ranked.
        places = np.flatnonzero(answers[rows] == UNASKED)
        for some in np.split(places, range(judge.rows_at_once, len(places), judge.rows_at_once)):
            if len(some):
                ledger.add(pa.table({ROW: rows[some], **judge(embedded.take(some))}))
        outside = np.ones(self.rows, bool)
        outside[self._pool] = False
        return state, np.flatnonzero(outside)

    def _draw(self, state: State) -> tuple[State, np.ndarray]:
        ranked = np.flatnonzero(np.isfinite(self._verdicts(state)[1]))
        coins = np.random.default_rng(self._seeds[2]).random(len(ranked))
        sample = ranked[coins < state.outlooks[-1].rate] if len(ranked) else ranked
        return replace(state, phase=SAMPLING, sample=self._put_numbers(sample)), sample

    def _certify(self, state: State) -> tuple[State, np.ndarray]:
        answers, (guesses, risk) = self._answers[0], self._verdicts(state)
        # NaN comes last.
        ranked = np.argsort(risk, kind="stable")[: np.sum(np.isfinite(risk))]
        sampled = np.zeros(self.rows, bool)
        sampled[self._numbers(state.sample)] = True
        rate = state.outlooks[-1].rate if len(ranked) else 0
        trial = Trial(
            guesses[ranked],
            sampled[ranked],
            answers[ranked],
            answers[~np.isfinite(risk)],
            rate,
            state.reserve,
        )
        certificate, deferred = certify(self.promise, trial), answers == UNASKED
        deferred[ranked[: certificate.trusted]] = False
        if deferred.any():
            return replace(state, phase=DEFERRING), np.flatnonzero(deferred)
        report = findings(self.promise, trial, certificate, self.classes.values.to_pylist())
        report.MergeFrom(state.report)
        most_risk = float(risk[ranked[certificate.trusted - 1]]) if certificate.trusted else None
        probe = state.student and Probe.from_bytes(self.store.get(state.student.probe))
        short = bool(probe and falls_short(probe, len(trial.mistakes), int(sampled.sum())))
        return replace(state, phase=CERTIFIED, report=report, most_risk=most_risk, fell_short=short), _NONE

    def _counted(self, state: State, missing: int) -> State:
        answers, error = self._answers
        asked, report = int(np.sum(answers != UNASKED)), CascadeReport()
        report.CopyFrom(state.report)
        if state.phase == TEACHING:
            report.teaching_rows = asked
        elif state.sample:
            report.sampled_rows = state.sample.rows - (missing if state.phase == SAMPLING else 0)
            report.deferred_rows = asked - report.teaching_rows - report.sampled_rows
        embedded = self.rows if state.verdicts else len(self._pool)
        embedded -= missing if state.phase in (EMBEDDING, RANKING) else 0
        failed = int(np.sum(answers == FAILED))
        return replace(state, predictions=embedded + asked, failed_rows=failed, error=error, report=report)

    def _missing(self, state: State, wanted: np.ndarray) -> np.ndarray:
        if state.phase not in (EMBEDDING, RANKING):
            return wanted[self._answers[0][wanted] == UNASKED]
        known = np.zeros(self.rows, bool)
        for rows, _ in self.ledger(state).tables() if len(wanted) else ():
            known[rows] = True
        return wanted[~known[wanted]]

    @cached_property
    def _seeds(self) -> list[int]:
        """Of the pool, the lessons and the sample, so that none says anything of another."""
        return np.random.SeedSequence(self.seed).generate_state(3).tolist()

    @cached_property
    def _pool(self) -> np.ndarray:
        chance = np.random.default_rng(self._seeds[0])
        return np.sort(chance.choice(self.rows, min(self.rows, POOL_ROWS), replace=False))

    @cached_property
    def _answers(self) -> tuple[np.ndarray, str]:
        """For each row a class's number, and the most common error."""
        answers, errors = np.full(self.rows, UNASKED, np.int32), Counter[str]()
        columns = (f"{OUTPUT_COLUMN}.{name}" for name in (self.classes.field, "error"))
        for rows, table in self.answers.tables(*columns):
            answers[rows] = self.classes.numbers(table)
            errors.update(pc.struct_field(table[OUTPUT_COLUMN], "error").drop_null()[:100].to_pylist())
        return answers, max(errors, key=errors.__getitem__, default="")[:_LONGEST_REASON]

    def _vectors(self) -> tuple[np.ndarray, pa.Array]:
        """The pool's rows, and the embedding model's predictions for them."""
        table = pa.concat_tables(each for _, each in self.ledger(State(EMBEDDING)).tables(OUTPUT_COLUMN))
        rows, places = np.unique(table[ROW].to_numpy(), return_index=True)
        return rows, table[OUTPUT_COLUMN].take(places).combine_chunks()

    def _verdicts(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        guesses, risk = np.zeros(self.rows, np.int32), np.full(self.rows, np.nan, np.float32)
        for rows, table in (
            self.ledger(replace(state, phase=RANKING)).tables(GUESS, RISK) if state.verdicts else ()
        ):
            guesses[rows], risk[rows] = table[GUESS].to_numpy(), table[RISK].to_numpy()
        return guesses, risk

    def _numbers(self, table: StoredTable | None) -> np.ndarray:
        return (
            TableReader(self.store, table).slice(0, table.rows)[ROW].to_numpy()
            if table and table.rows
            else _NONE
        )

    def _put_numbers(self, rows: np.ndarray) -> StoredTable:
        """In a folder of their own."""
        folder = f"{self.folder}/rows-{uuid.uuid4().hex}"
        tables = (pa.table({ROW: rows[at : at + _BLOCK_ROWS]}) for at in range(0, len(rows), _BLOCK_ROWS))
        stored = put_table(
            self.store, folder, blocks := [put_block(self.store, folder, each) for each in tables]
        )
        self._make_durable(stored.index, *(block.file for block in blocks))
        return stored

    def _read_student(self, files: StudentFiles) -> Student:
        probe = Probe.from_bytes(self.store.get(files.probe))
        if not files.examples:
            return Student(probe, np.zeros((0, 0), np.float32), _NONE, files.is_doubted)
        return Student(
            probe, is_doubted=files.is_doubted, **safetensors.numpy.load(self.store.get(files.examples))
        )

    def _put_student(self, student: Student) -> StudentFiles:
        examples = {name: np.ascontiguousarray(getattr(student, name)) for name in ("vectors", "labels")}
        contents = (student.probe.to_bytes(), safetensors.numpy.save(examples))
        self._make_durable(*(files := [self.store.put(self.folder, each) for each in contents]))
        return StudentFiles(probe=files[0], examples=files[1])

    def _make_durable(self, *files: StoredFile) -> None:
        for path in (*(file.path for file in files), posixpath.dirname(files[0].path), self.folder):
            self.store.make_durable(path)
