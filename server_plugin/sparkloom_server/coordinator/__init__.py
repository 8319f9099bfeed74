"""The process beside the Spark driver that answers clients and drives jobs. It never holds weights."""

import warnings

# We stay in Arrow, so pyspark's doubts about pandas 3 do not apply.
warnings.filterwarnings("ignore", message="PySpark does not yet fully support pandas")
