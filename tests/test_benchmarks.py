"""The benchmark runs. Its times are never judged here."""

import re
import subprocess
import sys

from support import REPOSITORY


def benchmark(*words):
    return subprocess.run([sys.executable, "-m", "benchmarks", *words], cwd=REPOSITORY, capture_output=True, text=True)


def test_cases_report_each_contender_and_both_scorers_agree():
    done = benchmark("trials", "search", "--size", "small", "--device", "cpu")

    assert done.returncode == 0, done.stderr
    ours, looped = re.findall(r"Rank-1 .*, mAP .*", done.stdout)
    assert ours == looped
    assert re.search(r"^arithmetic floor +\d", done.stdout, re.MULTILINE)
