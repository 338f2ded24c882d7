"""`gruserve prune`: removes the bundles that no model and no session needs. Servers may be running."""

import argparse
import os
from pathlib import Path

from gruserve.catalog.bundle_store import BundleStore
from gruserve.errors import Refusal

DAY_S = 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, os.environ.get("GRUSERVE_BUNDLE_DIR") or None
    add("--bundle-dir", type=Path, default=default, metavar="DIR", help="as for serve (default: the user's cache)")
    add("--grace", type=float, default=7, metavar="DAYS", help="to keep a bundle of whose sessions nothing is known")
    add("--dry-run", action="store_true", help="only say what would be removed")


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.grace < 10**5:
        raise Refusal("--grace must be a number of days, from 0 up")
    if arguments.bundle_dir is not None and not BundleStore.is_at(arguments.bundle_dir):
        raise Refusal(f"no server has kept bundles in {arguments.bundle_dir}; check --bundle-dir")
    try:
        for name, kept_for in BundleStore(arguments.bundle_dir).prune(arguments.grace * DAY_S, arguments.dry_run):
            print(
                f"kept {name}: {kept_for}"
                if kept_for
                else f"{'would remove' if arguments.dry_run else 'removed'} {name}"
            )
    except OSError as error:
        raise Refusal(f"pruning stopped: {error}") from error
