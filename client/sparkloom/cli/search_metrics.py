"""`sparkloom search-metrics`."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import takewhile

import pyarrow as pa

from sparkloom.cli import console, flags, reading, sources, writing
from sparkloom.cli.cluster import ClusterSource
from sparkloom.cli.files import TableFile
from sparkloom.cli.files.table import fold
from sparkloom.cli.files.writers import unguarded
from sparkloom.cli.parser import Arguments, Parser
from sparkloom.data import tables
from sparkloom.options.descriptions import described
from sparkloom.search.judged import guess_grades
from sparkloom.search.metrics import search_metrics
from sparkloom.transport import spark
from sparkloom.transport.spark import DataFrame, SparkSession
from sparkloom_protos.columns import field_paths
from sparkloom_protos.errors import DataError, PlanError
from sparkloom_protos.v1.tasks_pb2 import Task

_OPTIONS = ("k", "by_query")
_EXAMPLES = """\
sparkloom search-metrics hits.jsonl qrels.txt --query-column id --document-column docno
sparkloom search-metrics --table search.hits --table search.judgments --by-query
sparkloom search-metrics matches.csv known.csv --query-column id,ours --document-column id,theirs -k 1"""


def add_commands(root: Parser) -> None:
    parser = root.command("search-metrics", measure, "HITS JUDGMENTS", examples=_EXAMPLES)
    add = parser.add_argument
    sources.add_two_sources(
        parser,
        hits=f"What nearest wrote, or a TREC run. {reading.FILE_HELP}",
        judgments="A row for each judged pair, or TREC qrels.",
    )
    for role, usual in (("query", "qid"), ("document", "docid")):
        text = f"The {role} ids, by default {usual}. Give two if the files differ, the hits' first."
        add(f"--{role}-column", metavar="COLUMN", help=text)
    text = described(search_metrics)["relevance"].partition(" With False")[0]
    add("--relevance", metavar="COLUMN", help=text)
    add("--no-relevance", dest="relevance", action="store_false", help="Every judged pair is relevant.")
    flags.add_options(parser, search_metrics, _OPTIONS)
    writing.add_output_flags(parser)
    reading.add_reading_flags(parser)
    parser.keep_help_short("output output_format")


def measure(arguments: Arguments) -> None:
    """Print the nDCG, recall and MRR of a search's hits, as trec_eval does."""
    write = writing.writer(arguments)
    given = sources.sources_of(arguments, ("hits", "judgments"), "search-metrics needs HITS and JUDGMENTS.")
    names = zip(flags.pair(arguments, "query_column"), flags.pair(arguments, "document_column"), strict=True)
    hits, judgments = (_open(source, *own) for source, own in zip(given, names, strict=True))
    if judgments.is_empty():
        raise DataError(f"{judgments.rows.name} has no rows.")
    order = [name for name in ("score", "rank") if hits.rows.has(name)] or ["score"]
    grades = _grades(arguments, judgments, hits)
    found = hits.table({name: name for name in order})
    judged = judgments.table({"relevance": grades} if grades else {})

    def run(session: SparkSession) -> pa.Table:
        frames = (tables.as_frame(session, each) for each in (found, judged))
        options = flags.given(arguments, _OPTIONS)
        return spark.collect(search_metrics(*frames, relevance=bool(grades) and "relevance", **options))

    result = console.loom_of(arguments)._link.in_session(run, tables.session_of(found, judged))
    if "qid" in result.column_names:
        result = _in_order(result, judged).rename_columns({"qid": judgments.query})
    write(hits.rows if isinstance(hits.rows, TableFile) else None, [result])


def _in_order(result: pa.Table, judged: pa.Table | DataFrame) -> pa.Table:
    """That of the file's queries. A table has none, so its ids are sorted."""
    if not isinstance(judged, pa.Table):
        return result.sort_by("qid")
    places = {query: place for place, query in enumerate(dict.fromkeys(judged["qid"].to_pylist()))}
    queries = result["qid"].to_pylist()
    return result.take(sorted(range(len(result)), key=lambda row: places[queries[row]]))


@dataclass(frozen=True)
class _Pairs:
    """A file or a table with the ids of a query and of a document in each row."""

    rows: TableFile | ClusterSource
    arguments: Arguments
    query: str
    document: str

    def is_empty(self) -> bool:
        if isinstance(self.rows, TableFile):
            return not self.rows.num_rows
        with spark.our_errors():
            return self.rows.frame.isEmpty()

    def table(self, numbers: dict[str, str]) -> pa.Table | DataFrame:
        """The ids, and for each key of `numbers` the column that it names."""
        file, wanted = self.rows, {"qid": self.query, "docid": self.document, **numbers}
        if isinstance(file, ClusterSource):
            return file.select(wanted)
        rows = file.read(list(wanted.values()))
        ids = [file.cells(rows.table, column) for column in (self.query, self.document)]
        converter = reading.converter_for(file, "-", self.arguments, Task(reranking={}))
        values = converter.table(rows, dict.fromkeys(numbers, "relevance"), numbers).columns
        return pa.table([*(map(unguarded, ids) if file.delimiter else ids), *values], list(wanted))


def _open(source: sources.Source, query: str | None, document: str | None) -> _Pairs:
    query, document = query or "qid", document or "docid"
    rows: TableFile | ClusterSource
    if isinstance(source, ClusterSource):
        rows, match_is_json = source, False
    else:
        rows = source.open((query, document, f"match_{document}"), may_be_trec=True)
        if rows.format == "trec":
            return _Pairs(rows, source.arguments, "qid", "docid")
        # JSON holds a match with very many fields as text.
        match_is_json = rows.has("match") and rows.holds_json("match")
    known = {fold(".".join(path)) for path in field_paths(rows.schema)}
    nested, flat = fold(f"match.{document}") in known or match_is_json, rows.has(f"match_{document}")
    document = f"match.{document}" if nested else f"match_{document}" if flat else document
    try:
        pairs = _Pairs(rows, source.arguments, rows.column(query), rows.column(document))
    except DataError as error:
        raise DataError(f"{error} --query-column and --document-column name the columns of ids.") from None
    if pairs.query == pairs.document:
        raise PlanError(
            f"The queries' and the documents' ids are one column of {rows.name}, {query!r}. Name each "
            "side's own, as in --document-column id,docid."
        )
    return pairs


def _grades(arguments: Arguments, judgments: _Pairs, hits: _Pairs) -> str | None:
    """Their column, or None if every judged pair is relevant."""
    if "relevance" in arguments:
        return arguments.relevance or None
    rows, names = judgments.rows, judgments.rows.schema.names
    if isinstance(rows, TableFile) and rows.format == "trec" and not rows.has("relevance"):
        return None
    own = list(takewhile(_is_no_match, names))
    is_search = rows.has("rank") and own != names
    others = [name for name in names if name not in (judgments.query, judgments.document)]
    return guess_grades(
        {fold(name): name for name in others if not is_search or _is_no_match(name)},
        searched={fold(path[-1].removeprefix("match_")) for path in field_paths(hits.rows.schema)},
        before_match=list(map(fold, own)) if is_search else None,
        doubt=lambda names: (
            f"{rows.name} may have its grades in {names}. Name that column with --relevance, or pass "
            "--no-relevance if every row is a relevant pair."
        ),
    )


def _is_no_match(name: str) -> bool:
    return name.partition("_")[0] != "match"
