"""The command line: `python -m pytest_asrdiff cache show|clear`."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from pytest_asrdiff.config.settings import load_settings
from pytest_asrdiff.errors import AsrdiffError
from pytest_asrdiff.formatting import escape_controls
from pytest_asrdiff.runtime.cache import evict_entries, scan_entries


def main() -> None:
    parser = argparse.ArgumentParser("python -m pytest_asrdiff")
    parser.add_argument("subject", choices=["cache"])
    parser.add_argument("action", choices=["show", "clear"])
    parser.add_argument(
        "--asr-cache", metavar="DIR", help="Default: the one that pytest uses here."
    )
    arguments = parser.parse_args()
    flags = {} if arguments.asr_cache is None else {"--asr-cache": arguments.asr_cache}
    try:
        settings = load_settings(flags, working_directory=Path.cwd(), root_directory=Path.cwd())
    except AsrdiffError as error:
        sys.exit(str(error))
    if (directory := settings.cache_directory) is None:
        sys.exit("The cache is off. Name one with --asr-cache=DIR.")
    if arguments.action == "clear":
        evict_entries(directory, 0)
    counts, sizes = Counter[str](), Counter[str]()
    for entry in scan_entries(directory):
        counts[entry.store] += 1
        sizes[entry.store] += entry.size
    used_mb, limit_mb = sizes.total() / 1e6, settings.cache_limit / 1e6
    print(f"{escape_controls(str(directory))}: {used_mb:,.1f} MB of {limit_mb:,.0f} MB")
    for store, count in counts.items():
        print(f"  {store:<12}{count:>10,} entries {sizes[store] / 1e6:>10,.1f} MB")
    if arguments.action == "clear" and counts:
        sys.exit("These are in use by a run, or can't be removed. Try again when it has ended.")


if __name__ == "__main__":
    main()
