"""A client that has only SQL."""

import os
import subprocess

from sparkloom_server.launch.shim import spark_home

# It came with Spark 4.1.
HAS_JDBC_DRIVER = any((spark_home() / "jars" / "connect-repl").glob("spark-connect-client-jdbc*"))


def beeline(address, *statements):
    command = [spark_home() / "bin" / "beeline", "--silent=true", "--outputformat=tsv2", "--showHeader=false"]
    # The driver sends a token without TLS only to a host of this name.
    address = address.replace("127.0.0.1", "localhost")
    settings = {"SPARK_CONNECT_BEELINE": "1", "SPARK_HOME": str(spark_home())}
    settings["SPARK_BEELINE_OPTS"] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    return subprocess.run(
        [*command, "-u", f"jdbc:{address}", *(part for each in statements for part in ("-e", each))],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
