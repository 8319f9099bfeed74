"""A night's new rows beside the first night's many: python -m benchmarks.incremental"""

import argparse
import statistics
import tempfile
from pathlib import Path

import sparkloom as sl
from benchmarks.scoring import timed
from tests.faults import scoring
from tests.servers import TRUSTING, serving
from tests.topics import tiny_classifier

# Spark's own, in place of the tests'.
_DEFAULTS = {"spark.driver.extraJavaOptions": "", "spark.sql.shuffle.partitions": "200"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--new", type=int, default=10_000)
    parser.add_argument("--nights", type=int, default=3)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(folder, conf=TRUSTING | _DEFAULTS) as server,
        sl.connect(server.url) as loom,
    ):
        model, tickets = loom.upload(tiny_classifier(), name="tiny", progress=False), f"{folder}/tickets"

        def seconds(rows, **options):
            scoring.texts(loom.spark, rows, 2).write.mode("overwrite").parquet(tickets)
            table = loom.spark.read.parquet(tickets)
            took, scored = timed(lambda: loom.score(model, table, key="id", **options).wait(progress=False))
            assert scored.count() == scored.select("id").distinct().count() == rows
            return took

        seconds(5000, to_table="warm")
        plain = seconds(arguments.rows, to=Path(folder, "plain"))
        print(f"{arguments.rows:,} rows, not incremental: {plain:.1f} s", flush=True)
        for name, to in (("folder", {"to": Path(folder, "scored")}), ("table", {"to_table": "scored"})):
            sizes = [arguments.rows + night * arguments.new for night in range(arguments.nights + 1)]
            first, *later, quiet = (seconds(rows, incremental=True, **to) for rows in (*sizes, sizes[-1]))
            night = statistics.median(later)
            print(
                f"Into a {name}: the first night {first:.1f} s; {arguments.new:,} new rows {night:.1f} s, or "
                f"{night / plain:.2f} of the plain job; nothing new {quiet:.1f} s. All: {later}",
                flush=True,
            )


if __name__ == "__main__":
    main()
