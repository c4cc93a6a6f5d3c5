"""The Spark backend, which runs the same tasks on the executors. Its modules import pyspark."""
