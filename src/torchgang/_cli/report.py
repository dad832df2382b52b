"""`torchgang report`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from torchgang._client.attached_job import AttachedJob
from torchgang._command.parser import Parser
from torchgang._records import lookup
from torchgang._records.facts import StudyFacts
from torchgang._records.record import Record
from torchgang._report import page, search
from torchgang._report.job import JobReport
from torchgang._spec.errors import Error, UsageError, say
from torchgang._spec.paths import check_path
from torchgang._spec.settings import home
from torchgang._tuning.storage import exists


def main(words: Sequence[str]) -> None:
    about = "Write one self-contained HTML page about a job or a search, and print its path."
    parser = Parser(prog="torchgang report", description=about)
    parser.add_argument("id", metavar="ID", help="a job's id or `last`, or a search's id or storage")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: torchgang-ID.html")
    parser.add_argument("--name", help="the study's name, if the search was given one")
    flags = parser.parse_args(words)
    if storage := _storage(check_path("ID", flags.id)):
        title = "search" if "://" in storage else Path(os.path.abspath(storage)).name.removesuffix(".db")
        body = search.body(storage, flags.name)
    else:
        title, body = _of_records(flags.id)
    path = Path(os.path.expanduser(check_path("-o", flags.output or f"torchgang-{title}.html")))
    try:
        path.write_text(page.document(f"torchgang: {title}", body), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}. Name another file with -o.") from None
    print(path.absolute())


def _storage(wanted: str) -> str | None:
    # SQLite would make the file that a typo names.
    if (file := re.match(r"sqlite(?:\+\w+)?:///(?!file:)([^?]*)", wanted)) and not os.path.isfile(file[1]):
        raise UsageError(f"There is no file {os.path.abspath(file[1])}. Give the `storage` of the search.")
    if re.match(r"(sqlite|postgres\w*|mysql|mariadb)(\+\w+)?://", wanted) or exists(wanted):
        return wanted
    own = (folder for folder in home().glob("searches/*") if exists(str(folder)))
    return next((str(each) for each in own if wanted in (each.name, *os.listdir(each))), None)


def _of_records(wanted: str) -> tuple[str, page.Markup]:
    try:
        record = lookup.find(wanted)
    except UsageError:
        if study := _study_of_trials(wanted):
            return wanted, search.body(study["storage"], study["name"])
        raise
    return record.id, _of_job(record)


def _study_of_trials(wanted: str) -> StudyFacts | None:
    """A search with a storage of its own is known by its trials' records."""
    for record in lookup.newest_first()[0]:
        if record.facts.get("search") == wanted:
            if (study := record.facts.get("study")) and exists(study["storage"]):
                return study
            raise UsageError(f"Search {wanted} is in a database, or has been moved. Give its `storage`.")
    return None


def _of_job(record: Record) -> page.Markup:
    """A trial's page begins with its search."""
    parts = []
    try:
        AttachedJob(record).refresh()
        if (study := record.facts.get("study")) and exists(study["storage"]):
            parts.append(search.body(study["storage"], study["name"]))
    except Error as error:
        say(f"the page may be incomplete: {error}")
    return page.join(*parts, JobReport(record).body())
