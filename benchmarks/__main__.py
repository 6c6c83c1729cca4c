"""Checks that Undertow and its rivals agree, times them, and with --write updates docs/benchmarks.md."""

import argparse
import importlib
import json
import multiprocessing
import pkgutil
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report, suites
from benchmarks.harness import measure

RESULTS = Path(__file__).with_name("results.json")


def run_suite(name: str, only: str) -> list[dict]:
    results = []
    for case in importlib.import_module(f"benchmarks.suites.{name}").cases():
        if re.search(only, f"{case.table} | {case.row} | {case.column}"):
            results.append(measure(case) | {"suite": name})
            print(report.line(results[-1]), flush=True)
    return results


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--only", default="", help="a regular expression for 'table | row | column'")
    parser.add_argument("--write", action="store_true", help="update the results, the docs and the chart")
    options = parser.parse_args()
    results = []
    for name in options.suites or names:
        # A process for each suite, so that one rival's thread pools and settings never slow another's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results += process.submit(run_suite, name, options.only).result()
    print(report.summary(results))
    if options.write:
        earlier = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
        rerun = set() if options.only else {result["suite"] for result in results}
        kept = [result for result in earlier if result["suite"] not in rerun]
        merged = list({(r["table"], r["row"], r["column"]): r for r in kept + results}.values())
        merged.sort(key=lambda result: result["suite"])
        RESULTS.write_text("[\n" + ",\n".join(map(json.dumps, merged)) + "\n]\n")
        report.write(merged)


if __name__ == "__main__":
    from benchmarks.__main__ import main as importable_main  # child processes must be able to find run_suite

    importable_main()
