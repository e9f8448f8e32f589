"""Write the Prometheus rules, the Grafana dashboard and the runbook into a folder."""

import argparse
import os
import re
from pathlib import Path

from infersan.cli.output import replacing
from infersan.dashboards import alert_rules, grafana, runbook
from infersan.dashboards.text import printable
from infersan.errors import UsageError

_MAX_URL = 2000
# Prometheus expands the URL as a template, and refuses the whole file if that is malformed.
_LABEL = r"\{\{ *\$(?:labels|externalLabels)\.[a-zA-Z_]\w* *\}\}"
_URL = re.compile(rf"https?://(?!/)(?:{_LABEL}|[^\s{{}}#])+", re.IGNORECASE)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="created if it does not exist")
    parser.add_argument(
        "--runbook-url",
        metavar="URL",
        help="where you will publish runbook.html (default: alerts link to the server that fired)",
    )
    parser.add_argument("--force", action="store_true", help="replace files that differ")


def run(args: argparse.Namespace) -> tuple[str, int]:
    if not args.folder:
        raise UsageError("DIR is empty")
    folder = Path(os.path.expanduser(args.folder))
    url = None if args.runbook_url is None else _checked(args.runbook_url)
    texts = {
        "infersan-rules.yml": alert_rules.render(url),
        "infersan-dashboard.json": grafana.render(),
        "runbook.html": runbook.page(),
    }
    contents = {folder / name: text.encode() for name, text in texts.items()}
    try:
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"cannot write into {folder}: it is not a folder")
        stale = [path for path, content in contents.items() if not _holds(path, content)]
        if (taken := [path.name for path in stale if path.exists()]) and not args.force:
            raise UsageError(
                f"nothing was written: {folder} has a different {', '.join(taken)}; "
                "name another folder, or replace them with --force"
            )
        folder.mkdir(parents=True, exist_ok=True)
        for path in stale:
            # Prometheus and Grafana run as other users.
            with replacing(Path(os.path.realpath(path)), 0o666) as file:
                file.write(contents[path])
    except OSError as error:
        raise UsageError(f"cannot write into {folder}: {error.strerror or error}") from None
    lines = (f"{'wrote' if path in stale else 'up to date:'} {path}" for path in contents)
    return "\n".join(map(printable, lines)), 0


def _checked(url: str) -> str:
    url = url.strip().removesuffix("#")
    if len(url) > _MAX_URL or not url.isprintable() or not _URL.fullmatch(url):
        raise UsageError(
            f"--runbook-url takes an http or https URL of up to {_MAX_URL:,} characters, with no "
            "spaces and no #fragment, such as https://wiki.example/infersan/runbook.html"
        )
    return url


def _holds(path: Path, content: bytes) -> bool:
    if not path.exists():
        return False
    if not path.is_file():
        raise UsageError(f"nothing was written: {path} exists and is not a file")
    return path.stat().st_size == len(content) and path.read_bytes() == content
