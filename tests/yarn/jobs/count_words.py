"""Counts words through a shuffle: count_words.py INPUT OUTPUT GATE

Executors skip the words in `words/skip.txt`, which comes from an archive. Each map task leaves `GATE.held.N`
and waits until the local path GATE exists, so that a test can act in the middle of the job.
"""

import operator
import sys
import time
from pathlib import Path

from pyspark import SparkContext

source, target, gate = sys.argv[1:]


def words(index, lines):
    print("holding-this-task", file=sys.stderr, flush=True)
    Path(f"{gate}.held.{index}").touch()
    while not Path(gate).exists():
        time.sleep(0.1)
    skip = set(Path("words/skip.txt").read_text().split())
    return ((word, 1) for line in lines for word in line.split() if word not in skip)


with SparkContext(appName="count words") as spark:
    counts = spark.textFile(source, 4).mapPartitionsWithIndex(words).reduceByKey(operator.add, 3)
    counts.map(lambda pair: f"{pair[0]}\t{pair[1]}").saveAsTextFile(target)
