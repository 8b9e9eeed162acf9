"""This helper visits the dashboard. With $SCREENSHOTS, it saves each page in that folder."""

import os
import re
from pathlib import Path


class Visitor:
    """A browser's tab that notes every error, and every request that leaves the server."""

    def __init__(self, browser, link, **options):
        self.origin = re.match(r"https?://[^/]+", link)[0]
        self.context = browser.new_context(base_url=self.origin, **options)
        self.context.set_default_timeout(60_000)
        self.page, self.faults = self.context.new_page(), []
        self.page.on(
            "console", lambda message: message.type == "error" and self.faults.append(message.text)
        )
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.context.route(lambda url: not url.startswith(f"{self.origin}/"), self._refuse)
        self.page.goto(link)

    def _refuse(self, route):
        self.faults.append(route.request.url)
        route.abort()

    def read(self, path):
        assert self.page.goto(path).status == 200, self.page.inner_text("main")
        if folder := os.environ.get("SCREENSHOTS"):
            name = f"{path.replace('/', '_')}-{self.page.viewport_size['width']}.png"
            self.page.wait_for_load_state("networkidle")
            self.page.screenshot(path=Path(folder, name), full_page=True)
        return self.page.inner_text("main")

    def sees(self, where, text):
        self.page.locator(where).filter(has_text=text).first.wait_for()

    def refresh(self):
        """Have the page update itself, without waiting for its timer."""
        self.page.evaluate("refresh({parts: true})")
