"""These helpers open pages in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

from tests.support.parts import missing

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


def _program():
    return shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium")


@contextmanager
def chromium():
    """Start a Playwright browser that can look up no name."""
    from playwright.sync_api import sync_playwright

    flags = [*_FLAGS[1:], "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=_program(), args=flags)


def evaluate(page, script, folder, width=1100):
    """Return what the body of a JavaScript function returns, given the `document` of `page` once
    laid out.

    The page is framed and left as it is, so that its own content security policy still holds.
    """
    frame = folder / "frame.html"
    frame.write_text(
        f"<script>function look(document) {{ {script} }}</script><pre id=result></pre>"
        f'<iframe width={width} height=800 srcdoc="{html.escape(page)}" '
        'onload="result.textContent = JSON.stringify(look(this.contentDocument))"></iframe>',
        encoding="utf-8-sig",
    )
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [_program(), *_FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}"]
    done = subprocess.run(
        [*command, "--dump-dom", frame.as_uri()], capture_output=True, encoding="utf-8", timeout=300
    )
    result = re.search(r'<pre id="result">(.+?)</pre>', done.stdout, re.DOTALL)
    assert result, done.stderr
    return json.loads(html.unescape(result[1]))
