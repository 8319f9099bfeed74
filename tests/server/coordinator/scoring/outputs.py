"""A folder and a table behind one face, each read without the code that wrote it."""

import pyarrow.parquet as pq

from tests.topics import topic_rows

ROWS = [{"id": number, "text": row["text"]} for number, row in enumerate(topic_rows(300))]


def ended(job):
    job.wait(timeout=300, progress=False)
    return job


class Output:
    def __init__(self, loom, model, **to):
        self.loom, self.model, self.to = loom, model, to

    def submit(self, rows, model=None, **options):
        return self.loom.score(model or self.model, rows, **{"key": "id", **self.to, **options})

    def add(self, rows, model=None, **options):
        return ended(self.submit(rows, model, incremental=True, **options))

    def ids(self):
        return [row["id"] for row in self.rows()]

    def rows(self):
        return sorted(self.read().to_pylist(), key=lambda row: row["id"])


class Folder(Output):
    def __init__(self, loom, model, path):
        super().__init__(loom, model, to=path)
        self.path = path

    def read(self):
        return pq.read_table(self.path)


class Table(Output):
    def __init__(self, loom, model, name):
        super().__init__(loom, model, to_table=name)
        self.name = name

    def read(self):
        self.loom.spark.catalog.refreshTable(self.name)
        return self.loom.spark.table(self.name).toArrow()
