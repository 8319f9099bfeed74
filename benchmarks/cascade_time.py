"""A language model on every row, and the same job with a student: python -m benchmarks.cascade_time"""

import argparse
import random
import tempfile
from pathlib import Path

import sparkloom as sl
from benchmarks.data_sets import ag_news
from benchmarks.scoring import timed
from tests.servers import TRUSTING, serving

SECTIONS = ["World", "Sports", "Business", "Science and technology"]
ASKING = {
    "template": f"{{text}}\n\nWhich section of a newspaper is this article from? {', '.join(SECTIONS)}?",
    "choices": SECTIONS,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--rows", type=int, default=5000)
    arguments = parser.parse_args()
    news = random.Random(0).sample(ag_news(arguments.data), arguments.rows)
    rows = [{"id": number, "text": row["text"]} for number, row in enumerate(news)]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(folder, conf=TRUSTING | {"spark.driver.extraJavaOptions": ""}) as server,
        sl.connect(server.url) as loom,
    ):
        large = loom.pretrained(arguments.model)
        # Neither job pays for a download, or for loading the large model.
        loom.pretrained("sentence-transformers/all-MiniLM-L6-v2")
        loom.score(large, rows[:16], to=Path(folder, "warm"), key="id", **ASKING).wait(progress=False)

        def run(name, **options):
            def work():
                job = loom.score(large, rows, to=Path(folder, name), key="id", **ASKING, **options)
                return job, job.wait(progress=False)

            seconds, (job, output) = timed(work)
            answers = [row.text for row in output.orderBy("id").select("prediction.text").collect()]
            right = sum(SECTIONS[row["label"]] == text for row, text in zip(news, answers, strict=True))
            print(f"{name}: {seconds:.0f} s, accuracy {right / len(rows):.1%}", flush=True)
            return seconds, job, answers

        quick, job, ours = run("cascade", agreement=0.95, seed=0)
        print(job.report(), flush=True)
        slow, _, theirs = run("plain")
        agreement = sum(map(str.__eq__, ours, theirs)) / len(rows)
        print(f"Time saved: {1 - quick / slow:.0%} ({slow / quick:.1f} times as fast), at {agreement:.1%}")


if __name__ == "__main__":
    main()
