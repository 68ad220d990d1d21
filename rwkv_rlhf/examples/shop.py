"""Prints the demo's synthetic preference pairs as CSV, for the tutorial.

python -m rwkv_rlhf.examples.shop > shop.csv
"""

import csv
import json
import signal
import sys

from rwkv_rlhf.data import demo

if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends quietly when piped into `head`
    writer = csv.DictWriter(sys.stdout, ["prompt", "chosen", "rejected"], lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(json.loads, demo.files()["pairs.jsonl"].splitlines()))
