"""Saves the classes that a server loads, for the JVM's class data sharing: python -m tests.class_archive"""

import tempfile

import sparkloom as sl
from tests.servers import CLASS_ARCHIVE, serving

if __name__ == "__main__":
    CLASS_ARCHIVE.parent.mkdir(exist_ok=True)
    CLASS_ARCHIVE.unlink(missing_ok=True)
    saving = f'-XX:TieredStopAtLevel=1 "-XX:ArchiveClassesAtExit={CLASS_ARCHIVE}" -Xlog:disable'
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(folder, conf={"spark.driver.extraJavaOptions": saving}) as server,
        sl.connect(server.url) as loom,
    ):
        rows = loom.spark.createDataFrame([(1, "one")], "id long, text string")
        rows.mapInArrow(lambda batches: batches, rows.schema).groupBy("text").count().sort("text").collect()
