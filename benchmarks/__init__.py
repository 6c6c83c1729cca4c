"""Undertow beside its rivals. `python -m benchmarks --help` lists the options."""
