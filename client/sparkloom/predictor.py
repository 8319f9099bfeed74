from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, overload

import pyarrow as pa
from typing_extensions import Unpack

from sparkloom.data import tables
from sparkloom.data.inputs import argument_table, holds_texts, refuse_paths, without_absent
from sparkloom.data.prompts import as_cell, cell_column
from sparkloom.data.spreading import small_scan, spread
from sparkloom.data.tables import Rows, Table
from sparkloom.display import summaries
from sparkloom.display.shortfalls import Shortfalls
from sparkloom.evaluation import Evaluation
from sparkloom.inference_options import EvaluateOptions, PredictOptions, RunOptions
from sparkloom.options.descriptions import spells_out_options
from sparkloom.options.inference import inference_options, template_columns
from sparkloom.options.messages import build, refuse_unknown
from sparkloom.tasks import Task, class_of, roles_of, spec_of
from sparkloom.transport import spark
from sparkloom.transport.link import Link
from sparkloom.transport.pieces import pieces
from sparkloom.transport.spark import PEER, Column, DataFrame, SparkSession
from sparkloom_protos.columns import find_field, quoted
from sparkloom_protos.errors import PlanError
from sparkloom_protos.v1 import inference_pb2, models_pb2
from sparkloom_protos.v1.production_pb2 import RegisterModel
from sparkloom_protos.v1.service_pb2 import Query, Reply

TokenRows = Iterable[Iterable[int] | None]


@spells_out_options
class Predictor:
    """The calls that run a model: on lists, on tables, as a Column and in SQL."""

    def __init__(self, link: Link, info: models_pb2.ModelInfo) -> None:
        self._link = link
        self._info = info
        self._reference = models_pb2.ModelRef(id=info.id, owner=info.owner)

    @property
    def task(self) -> str:
        """Such as "text-classification"."""
        return summaries.task_name(self._info.task)

    @property
    def input_columns(self) -> list[str]:
        """The columns that `transform` reads by default."""
        return list(self._info.input_columns)

    def __call__(self, *columns: str | Column, **options: Unpack[PredictOptions]) -> Column:
        """The predictions as a Column. By default it reads the columns that the model was trained on."""
        call = self._call("predict", options)
        # The server cannot tell this from `predict` on pairs, which a pretrained classifier takes.
        if self._task_class._takes_pairs and len(columns) > len(self.input_columns) == 1:
            raise PlanError(
                f"The model takes 1 input(s) a row (text), but got {len(columns)}. Join the texts with "
                "concat_ws, or use a model whose task names a text_pair."
            )
        return self._column(
            call, columns or list(map(cell_column, template_columns(call.options))) or self.input_columns
        )

    def transform(
        self,
        data: Rows,
        *,
        input_columns: str | Sequence[str] | None = None,
        output_column: str = "prediction",
        **options: Unpack[PredictOptions],
    ) -> DataFrame:
        """A lazy DataFrame of the data with a column of predictions added. Streams work too.

        Args:
            data: A DataFrame, or rows on the client.
            input_columns: The columns to read. By default, those that the model was trained on.
            output_column: The column to add.
        """
        call = self._call("predict", options)
        wanted = [input_columns] if isinstance(input_columns, str) else input_columns or self._inputs(call)

        def add_column(session: SparkSession) -> DataFrame:
            frame = tables.as_frame(session, data)
            if output_column.casefold() in map(str.casefold, frame.columns):
                raise PlanError(
                    f"The data has a column {output_column!r} already. Pass another output_column."
                )
            names = without_absent(wanted, None if input_columns else self._optional(call), frame.columns)
            if self._task_class._takes_texts_too and not input_columns:
                refuse_paths(frame, names[0])
            column = self._column(
                call, [spark.col(quoted(*find_field(name, frame.schema))) for name in names]
            )
            # Spark spreads local rows by itself.
            frame = self._for_every_slot(frame) if frame is data else frame
            scored = frame.select("*", column.alias(output_column))
            _ = scored.schema  # Analysed now, so that a wrong option is our error and not Spark's.
            return scored

        return self._link.in_session(add_column, tables.session_of(data))

    def register(self, name: str, **options: Unpack[PredictOptions]) -> None:
        """Makes the model a SQL function of `loom.spark`, as in SELECT topic(body).label FROM news."""
        values = {"name": name, "model": self._reference, "options": self._options("predict", options)}
        self._link.change_session(register_model=build(RegisterModel, values, owner="register"))

    def predict(self, inputs: Iterable[Any] | Rows, **options: Unpack[PredictOptions]) -> list[Any]:
        """A prediction for each input, in order, and None for None. Several inputs a row go in a tuple."""
        call = self._call("predict", options)
        return self._collect(call, self._arguments(call, inputs))

    @overload
    def generate(self, prompts: Column, **options: Unpack[PredictOptions]) -> Column: ...

    @overload
    def generate(self, prompts: Iterable[Any] | Rows, **options: Unpack[PredictOptions]) -> list[Any]: ...

    def generate(self, prompts: Any, **options: Unpack[PredictOptions]) -> Any:
        """Generates text for each prompt or chat, with the options of transformers' generate.

        Returns a list for a list of prompts, and a Column for a Column.
        """
        call = self._call("generate", options)
        if isinstance(prompts, Column):
            return self._column(call, [prompts])
        return self._collect(call, self._arguments(call, prompts))

    @overload
    def forward(
        self,
        *,
        input_ids: str | Column,
        attention_mask: str | Column | None = None,
        **options: Unpack[PredictOptions],
    ) -> Column: ...

    @overload
    def forward(
        self,
        *,
        input_ids: TokenRows,
        attention_mask: TokenRows | None = None,
        **options: Unpack[PredictOptions],
    ) -> list[Any]: ...

    def forward(
        self, *, input_ids: Any, attention_mask: Any = None, **options: Unpack[PredictOptions]
    ) -> Any:
        """The logits for rows of token ids. Lists give a list; Columns, or their names, give a Column."""
        call = self._call("forward", options)
        given = {"input_ids": input_ids} | (
            {} if attention_mask is None else {"attention_mask": attention_mask}
        )
        if isinstance(input_ids, str | Column):
            return self._column(call, list(given.values()))
        return self._collect(call, tables.as_arrow(given))

    def evaluate(
        self,
        data: Table,
        *,
        by: str | None = None,
        generate: bool = False,
        **options: Unpack[EvaluateOptions],
    ) -> Evaluation:
        """The task's metrics over all the rows. Name a column by its role if it differs, as label="topic".

        With generate=True, the model also answers each row, with any options of `generate`. That adds
        exact_match, rouge1, rouge2, rougeL, bleu and chrf. With `by`, the name of a column, the result's
        `slices` has the same for each of its values. A stored model of your own keeps the result.
        """
        request = self._evaluate_message(by, generate, options)

        def send(session: SparkSession) -> Reply:
            if self._info.version or request.data.HasField("hub_dataset"):
                return self._link.interruptible(session, request.tags, evaluate_dataset=request)
            frame = spark.query_frame(session, Query(client=PEER, evaluate=request))
            return Reply.FromString(spark.collect(frame)[0][0].as_py())

        result = Evaluation(self._on_rows(request, data, send).evaluation)
        result.by = by
        result._warn()
        return result

    @property
    def _task_class(self) -> type[Task]:
        return class_of(self._info.task)

    def _evaluate_message(
        self, by: str | None, generate: bool, options: Mapping[str, Any]
    ) -> inference_pb2.Evaluate:
        columns, roles = dict[str, Any](options), self._task_class._roles()
        known = PredictOptions.__annotations__.keys() - roles
        given = {name: columns.pop(name) for name in known & columns.keys()}
        running = {name: given.pop(name, None) for name in ("batch_size", "precision")}
        running["max_length"] = given.get("max_input_length") if generate else given.pop("max_length", None)
        if given and not generate:
            raise PlanError(f"evaluate has no option {min(given)!r}, unless generate=True.")
        for role, column in columns.items():
            if not isinstance(column, str):
                refuse_unknown("evaluate", [role], [*RunOptions.__annotations__, *roles])
                raise PlanError(f"{role} must be the name of a column, not {column!r}.")
        answering = self._options("evaluate", given) if generate else None
        values = {"model": self._reference, "columns": columns, "generate": answering, **running}
        return build(inference_pb2.Evaluate, {**values, "by": by}, owner="evaluate")

    def _on_rows(
        self,
        request: inference_pb2.Evaluate,
        data: Table,
        send: Callable[[SparkSession], Reply],
        others: Iterable[Predictor] = (),
    ) -> Reply:
        """Puts the data into the request, with the columns that the `others` read too, and sends it."""
        read = [each._evaluated_columns(request.columns) for each in (self, *others)]
        wanted = set[str]().union(*read, filter(None, [request.by])) if all(read) else set()

        def run(session: SparkSession) -> Reply:
            request.data.CopyFrom(tables.table_message(session, data, wanted))
            return send(session)

        return self._link.in_session(run, tables.session_of(data))

    def _evaluated_columns(self, renamed: Mapping[str, str]) -> set[str]:
        """The columns of local data that are worth sending; empty where only the server can tell."""
        trained = roles_of(self._info.task)
        kept = {name for name, role in trained.items() if role not in renamed}
        return kept.union(renamed.values()) if trained else set()

    def _for_every_slot(self, frame: DataFrame) -> DataFrame:
        if scan := small_scan(frame):
            scan.model.CopyFrom(self._reference)
            if partitions := self._link.query(spread=scan).partitions:
                return spread(frame, partitions)
        return frame

    def _call(self, method: str, options: Mapping[str, Any]) -> inference_pb2.ModelCall:
        return inference_pb2.ModelCall(
            model=self._reference, method=method, options=self._options(method, options)
        )

    def _options(self, owner: str, options: Mapping[str, Any]) -> inference_pb2.InferenceOptions:
        def parse_ddl(text: str) -> Any:
            return self._link.in_session(lambda session: spark.parse_ddl(session, text))

        return inference_options(options, owner=owner, parse_ddl=parse_ddl)

    def _inputs(self, call: inference_pb2.ModelCall) -> list[str]:
        return [name.replace("`", "") for name in template_columns(call.options)] or self.input_columns

    def _optional(self, call: inference_pb2.ModelCall) -> str | None:
        role = None if call.options.template else self._task_class._optional_input
        return role and getattr(spec_of(self._info.task), role)

    def _column(self, call: inference_pb2.ModelCall, columns: Sequence[Any]) -> Column:
        for column in columns:
            if not isinstance(column, str | Column):
                raise PlanError(
                    f"A model is called on columns, not on {type(column).__name__}. Use predict()."
                )
        arguments = [spark.col(quoted(column)) if isinstance(column, str) else column for column in columns]
        if call.options.template:
            arguments = list(map(as_cell, arguments))
        return spark.call_column(self._info.name or "model", call, arguments)

    def _arguments(self, call: inference_pb2.ModelCall, inputs: Any) -> pa.Table:
        task = self._task_class
        if task._takes_texts_too and holds_texts(inputs, self._inputs(call)):
            return argument_table(inputs, ["text"], list, takes_pairs=False, optional=None)
        return argument_table(
            inputs,
            self._inputs(call),
            task._prepare_inputs,
            takes_pairs=task._takes_pairs,
            optional=self._optional(call),
            as_cells=bool(call.options.template),
        )

    def _collect(self, call: inference_pb2.ModelCall, arguments: pa.Table) -> list[Any]:
        predictions = self._predictions(call, shortfalls := Shortfalls(), arguments)
        shortfalls.warn(stacklevel=3)
        return predictions.to_pylist()

    def _predictions(
        self, call: inference_pb2.ModelCall, shortfalls: Shortfalls, arguments: pa.Table
    ) -> pa.ChunkedArray:
        """A query for each piece, since the driver holds all the rows of a query, several times over."""
        call.reported = True
        run = partial(spark.select_once, column=self._column(call, arguments.column_names))
        # Listed first, so that a row that is too large is refused before any is scored.
        parts = [self._link.in_session(partial(run, table=piece)) for piece in list(pieces(arguments))]
        return shortfalls.take(pa.concat_tables(parts)[0])
