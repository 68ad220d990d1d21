"""Prints the demo's synthetic preference pairs as CSV, for the tutorial.

python -m rwkv_rlhf.examples.shop > shop.csv
"""

import csv
import json
import sys

from rwkv_rlhf import demo

if __name__ == "__main__":
    writer = csv.DictWriter(sys.stdout, ["prompt", "chosen", "rejected"], lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(json.loads, demo.files()["pairs.jsonl"].splitlines()))
