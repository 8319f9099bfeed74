"""--table and --query in place of a file. The same rows in a file, or the Python call, are the reference."""

import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

from sparkloom.cli import build_parser, console
from sparkloom.transport import spark
from tests.client.cli.test_search import PASSAGES, QUESTIONS, hits_of, save_both
from tests.client.cli.test_usage import commands
from tests.comparing import near
from tests.server.tasks.text.sentence_models import embedder
from tests.topics import tiny_encoder, topic_rows

ROWS = pd.DataFrame(topic_rows(12, seed=5)).rename(columns={"text": "Body Text", "label": "LABEL"})
ROWS.insert(0, "Row_ID", range(len(ROWS)))
# The flags whose FILE holds no rows to read.
OTHER_FILES = {"--output", "--plan", "--save-plan", "--training-arguments"}


@pytest.fixture(scope="module")
def views(loom):
    frames = {
        "cli_rows": loom.spark.createDataFrame(ROWS),
        "cli_questions": loom.spark.createDataFrame(QUESTIONS.items(), "qid string, question string"),
        "cli_passages": loom.spark.createDataFrame(PASSAGES.items(), "docid string, body string"),
    }
    for name, frame in frames.items():
        frame.createOrReplaceTempView(name)
    return frames


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return embedder(tmp_path_factory.mktemp("shell-tables")).as_uri()


def unordered(rows):
    return sorted(rows, key=lambda row: [str(value) for value in row])


def test_wherever_a_command_takes_a_file_of_rows_it_takes_a_table_or_a_query():
    readers = [parser for parser in commands(build_parser()) if "--delimiter" in parser.flags]
    assert {"train", "score", "nearest", "search-metrics"} < {each.prog.split()[-1] for each in readers}
    for parser in commands(build_parser()):
        files = [
            "--" if action.nargs == "?" or not action.option_strings else f"{action.option_strings[-1]}-"
            for action in parser._actions
            if ("FILE" in str(action.metavar) or (parser in readers and action.nargs == "?"))
            and OTHER_FILES.isdisjoint(action.option_strings)
        ]
        assert files or parser not in readers, parser.prog
        for start in files:
            assert {f"{start}table", f"{start}query"} <= parser.flags.keys(), parser.prog


def test_a_file_may_follow_the_flags():
    parsed = build_parser().parse_args(shlex.split("evaluate topics --text body a.csv --json"))
    assert (parsed.model, parsed.file) == ("topics", "a.csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate topics", "a FILE, --table or --query"),
        ("compare topics:1 topics:2 a.csv", "joined by commas"),
        ("predict topics a.csv --table t", "only one"),
        ("predict topics --table t --input cat", "only one"),
        ("score topics --table t --query q --key id --to /x", "only one"),
        ("train --from-model m --table t --validation 0.1 --validation-table v", "only one of --validation"),
        (
            "train --from-model m --table t --validation-table v --sheet March",
            "--sheet says how",
        ),
        ("predict topics --table t --no-header", "--no-header says how"),
        ("evaluate topics --query q --label-separator ;", "split()"),
        ("nearest m a.csv --table t --right-sheet March", "--right-sheet says how"),
        ("nearest m a.csv b.csv --table t", "needs two"),
        ("search-metrics --table t", "needs HITS and JUDGMENTS"),
    ],
)
def test_a_mistake_is_refused_before_a_server_starts(cli, monkeypatch, line, message):
    monkeypatch.setattr(console, "connect", lambda remote: pytest.fail("it connected"))
    result = cli(line)
    assert (result.code, len(result.err.splitlines())) == (2, 1) and message in result.err


def test_rows_on_the_command_line_replace_those_of_a_plan(cli):
    cli("train a.csv --sheet March --validation 0.1 --from-model m --save-plan a.json").ok()
    cli("train --plan a.json --table t --save-plan b.json --validation-query", "SELECT 1").ok()
    expected = {"table": "t", "validation_query": "SELECT 1", "from_model": "m"}
    assert json.loads(Path("b.json").read_text()) == expected
    cli("train c.csv --plan b.json --save-plan c.json").ok()
    assert json.loads(Path("c.json").read_text()).keys() == {"file", "validation_query", "from_model"}


def test_only_a_query_runs(cli, loom, topics):
    loom.spark.sql("CREATE TABLE cli_kept USING parquet AS SELECT 'cat' AS text")
    for statement in (
        "DROP TABLE cli_kept",
        "INSERT INTO cli_kept VALUES ('dog')",
        "WITH more AS (SELECT 'dog') INSERT INTO cli_kept SELECT * FROM more",
        "FROM cli_kept INSERT INTO cli_kept SELECT text",
        "/* SELECT */ TRUNCATE TABLE cli_kept",
        "SELECT 'cat' AS text; DROP TABLE cli_kept",
        "EXECUTE IMMEDIATE 'DROP TABLE cli_kept'",
        "BEGIN DROP TABLE cli_kept; END",
        "",
    ):
        refused = cli("predict topics --query", statement)
        assert (refused.code, refused.out) == (2, "") and "it was not run" in refused.err, statement
    for name in ("cli_kept; DROP TABLE cli_kept", "(SELECT 'cat' AS text)", "cli_kept WHERE true"):
        assert cli("predict topics --table", name).code == 2
    query = "-- All of it\nWITH a AS (TABLE cli_kept) SELECT text, ';--{x}' AS b FROM a; -- That's it\n"
    assert [(row["text"], row["b"]) for row in cli("predict topics --query", query).json_lines()] == [
        ("cat", ";--{x}")
    ]
    loom.spark.sql("DROP TABLE cli_kept")


@pytest.mark.parametrize(
    ("rows", "code", "message"),
    [
        ("--table nowhere", 2, "--table: The table or view `nowhere` cannot be found."),
        ("--query 'SELECT bdy FROM cli_passages'", 2, "`body`"),
        ("--query 'SELECT * FROM cli_rows WHERE (1 ='", 2, "It ends too early."),
        ("--query 'SELEC 1'", 2, "'SELEC'"),
        ("--table cli_rows", 3, "cli_rows has no column 'text'."),
        ("--query 'SELECT 1 AS a, 2 AS A, body AS text FROM cli_passages'", 3, "2 columns 'a'"),
        ("--query 'SELECT int(body), body AS text FROM cli_passages' -o out.csv", 3, "cannot be cast"),
    ],
)
def test_sparks_errors_take_one_line(cli, views, topics, rows, code, message):
    result = cli("predict topics", *shlex.split(rows))
    assert (result.code, result.out, len(result.err.splitlines())) == (code, "", 1)
    assert message in result.err and not list(Path().iterdir())


def test_predict_and_evaluate_give_what_they_give_for_a_file(cli, views, topics):
    ROWS.to_csv("rows.csv", index=False)
    query = "SELECT * FROM cli_rows ORDER BY row_id DESC"
    found = cli("predict topics --text body-text --query", query).json_lines()
    of_file = cli("predict topics rows.csv --text body-text --json").json_lines()
    assert found == near([row | {"Row_ID": int(row["Row_ID"])} for row in reversed(of_file)])
    of_table, of_file = (
        cli(f"evaluate topics {rows} --text body_text --json").json()
        for rows in ("--table cli_rows", "rows.csv")
    )
    assert of_table == near(of_file)
    none = cli("predict topics --output-format csv --query", "SELECT 'cat' AS text LIMIT 0")
    assert none.ok().out == "text,prediction_label,prediction_score\n"
    long = cli(
        "predict topics --query", "SELECT named_struct('a', repeat('cat ', 600)) AS s", "--text", "s.a"
    )
    assert "1 of 1 row(s) were cut" in long.ok().err


def test_training_leaves_a_table_on_the_cluster(cli, views, monkeypatch):
    def train(rows, *more):
        flags = "--task text-classification --text body_text --max-steps 2 --workers 1 --name tabled --json"
        return cli(f"train --model {tiny_encoder().as_uri()} {flags} {rows}", *more).json()

    with monkeypatch.context() as patch:
        for name in ("collect", "arrow_frame"):
            patch.setattr(spark, name, lambda *_: pytest.fail("rows passed through the client"))
        job = train("--table cli_rows --validation-query", "SELECT * FROM cli_rows LIMIT 5")
    assert job["counts"]["rows"] == 12 + 5 and "accuracy" in job["metrics"]
    # The file's labels are text until they take the type of the table's.
    Path("held_out.csv").write_text("body_text,label\ncat,0\nrome,1\n")
    query = "SELECT `Body Text`, string(row_id % 2) AS label FROM cli_rows"
    assert train("--validation held_out.csv --query", query)["counts"]["rows"] == 12 + 2


def test_score_finds_a_querys_columns_as_it_does_a_files(cli, loom, views, topics):
    query = "SELECT * FROM cli_rows WHERE row_id < 3"
    cli("score topics --text bodytext --key rowid --to-table cli_scored --query", query).ok()
    scored = loom.spark.table("cli_scored").select("Row_ID", "prediction.label").collect()
    assert sorted(map(tuple, scored)) == [
        (number, each["label"]) for number, each in enumerate(topics.predict(ROWS["Body Text"][:3]))
    ]


def test_each_side_of_a_search_is_a_file_or_a_table(cli, loom, views, model):
    save_both()
    sides = ["q.csv p.csv", "--table cli_questions p.csv", "q.csv --table cli_passages"]
    files, *others = (
        cli(f"nearest {model} {each} --on question,body -k 2 --json")
        for each in (*sides, "--table cli_questions --table cli_passages")
    )
    for result in others:
        assert unordered(hits_of(result.json_lines())) == near(unordered(hits_of(files.json_lines())))
        assert "1 of 4 row(s) have no match" in result.err
    assert others[1].json_lines() == near(files.json_lines())

    Path("hits.jsonl").write_text(files.out)
    Path("judged.csv").write_text("qid,docid,grade\n1e3,01,2\n007,02,1\n007,00,3\n007,04,1\n")
    judged = pd.read_csv("judged.csv", dtype={"qid": str, "docid": str})
    loom.spark.createDataFrame(judged).createOrReplaceTempView("cli_judged")
    expected = cli("search-metrics hits.jsonl judged.csv --by-query").json_lines()
    hits = f"SELECT * FROM json.`{Path('hits.jsonl').absolute()}`"
    found = cli("search-metrics --by-query --query", hits, "--table", "cli_judged").json_lines()
    assert found == near(expected[::-1]) and any(row["ndcg"] for row in found)


def test_a_search_among_a_tables_vectors_leaves_them_out(cli, loom, views, model):
    embedding = loom.pretrained(model)
    vectors = embedding.transform(views["cli_passages"], input_columns="body", output_column="vector")
    vectors.createOrReplaceTempView("cli_vectors")
    [hit] = cli(f"nearest {model} --table cli_vectors --on vector -k 1 --input", PASSAGES["03"]).json_lines()
    assert hit["match"] == {"docid": "03", "body": PASSAGES["03"]}


def test_chunk_and_duplicates_give_what_python_does(cli, loom, views, model):
    embedding, passages = loom.pretrained(model), views["cli_passages"]
    query = "SELECT docid AS chunk, body FROM cli_passages"
    result = cli(f"chunk {model} --on BODY --max-length 6 --query", query)
    expected = embedding.chunk(passages, "body", max_length=6).drop("body").collect()
    assert unordered(tuple(row.values()) for row in result.json_lines()) == unordered(map(tuple, expected))
    assert "is written as 'input_chunk'" in result.err

    query = "SELECT body FROM cli_passages UNION ALL SELECT min(body) FROM cli_passages"
    rows = cli(f"duplicates {model} --threshold 0.99999 --query", query).json_lines()
    assert [row["body"] for row in rows if not row["keep"]] == [min(PASSAGES.values())]
    assert len({row["group"] for row in rows}) == len(PASSAGES) == len(rows) - 1
