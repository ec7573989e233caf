"""reidkit timed beside stated baselines, in one run. `python -m benchmarks --help` says how."""
