"""Tells a file's format by its content, never by its name."""

import re
from typing import Any

from burstlane.formats.tabular.exported_text import decode
from burstlane.formats.tabular.tables import NoHeaderError, Table, read_table
from burstlane.model.errors import InputError
from burstlane.planner.history.cells.names import is_known
from burstlane.planner.history.cells.sheet import Sheet
from burstlane.planner.history.findings import Findings, listed
from burstlane.planner.history.formats import books, documents, kubernetes, prometheus, slurm, swf
from burstlane.planner.history.formats.monitors import table_of_log
from burstlane.planner.history.formats.tables import read_sheet
from burstlane.planner.history.formats.workbooks import is_workbook, table_of_workbook
from burstlane.planner.history.options import ReadOptions

_NEAR_MISSES = {
    r"apiVersion: ": "is YAML. Export pods with: kubectl get pods --all-namespaces -o json",
    r"(?:NAMESPACE +)?NAME +READY +STATUS": "lacks GPUs and times. Add -o json to kubectl.",
    r"# (?:HELP|TYPE) ": "is one scrape of an exporter. Ask Prometheus's /api/v1/query_range.",
    r"(?i)<(?:!doctype|html|\?xml)": "is a web page or XML. Export the data as CSV or JSON.",
    r"=+NVSMI LOG=+": "is from nvidia-smi -q. Log with: nvidia-smi --format=csv --loop=10 "
    "--query-gpu=timestamp,uuid,name,utilization.gpu",
}


def read_content(data: bytes, name: str, options: ReadOptions) -> Findings:
    """Read one file with the reader for its format, and return what it holds."""
    findings = Findings(name)
    try:
        if is_workbook(data):
            _read_table(table_of_workbook(data, name, options), "workbook", options, findings)
        else:
            _read_text(decode(data, name), options, findings)
    except NoHeaderError as error:
        cells = [cell or '""' for cell in error.first_row]
        raise InputError(
            f"{name} has no header. Its first row has {len(cells)} fields: {listed(cells, 8)}. "
            "Name them all in order with --columns, as given to sacct's --format or "
            "nvidia-smi's --query-gpu, or like --columns submit,duration,gpus."
        ) from None
    return findings


def _read_text(text: str, options: ReadOptions, findings: Findings) -> None:
    """Read text as JSON, the Standard Workload Format, a tool's log or else a table."""
    name = findings.name
    for opening, problem in _NEAR_MISSES.items():
        if re.match(opening, text[:1000].lstrip()):
            raise InputError(f"{name} {problem}")
    if documents.is_json(text):
        _read_json(documents.read_documents(text, name), options, findings)
    elif not options.columns and swf.is_swf(text):
        swf.read_swf(text, options, findings)
    elif log := table_of_log(text, name):
        _read_table(*log, options, findings)
    else:
        named = set(options.roles.values())
        table = read_table(
            text,
            name,
            knows=lambda cell: cell in named or is_known(cell),
            columns=options.columns,
            delimiter=options.delimiter,
            mend=slurm.mend,
        )
        _read_table(table, "text", options, findings)


def _read_json(parsed: list[Any], options: ReadOptions, findings: Findings) -> None:
    """Read JSON documents as Prometheus's, Kubernetes', our own, Slurm's or else a table."""
    name = findings.name
    replies = [prometheus.results_in(document, name) for document in parsed]
    if any(reply is not None for reply in replies):
        series = [item for reply in replies for item in reply or ()]
        prometheus.read_results(series, options, findings)
        return
    records = [record for document in parsed for record in documents.records_in(document)]
    for error in documents.objects_at(parsed[0], "errors")[:1]:
        reason = documents.text_of(error.get("description") or error.get("error"))[:200]
        findings.warn(f"The tool that wrote it reported an error: {reason!r}.")
    if not records:
        raise InputError(f"{name} lists nothing. Export a period with work in it.")
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"{name} is not a list of objects. Give each job or sample named fields.")
    if any(map(kubernetes.is_object, records[:20])):
        kubernetes.read_pods(records, options, findings)
    elif books.is_workload(records[0]):
        books.read_workloads(records, options, findings)
    elif slurm.is_sacct_record(records[0]):
        table = slurm.table_of_json(name, records)
        _read_table(table, "JSON", options.for_fixed_format(), findings)
        findings.columns = {}
    else:
        _read_table(documents.table_of_records(name, records), "JSON", options, findings)


def _read_table(table: Table, container: str, options: ReadOptions, findings: Findings) -> None:
    findings.format = f"{read_sheet(Sheet(table, options, findings))} ({container})"
