"""A browser, and a plain client of the console."""

import html
import re
import shutil
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

from playwright.sync_api import sync_playwright

from coordinator.web.console.routes import ACTIONS

MARKUP = '"><img src=x onerror=alert`1`><b>{{7*7}}</b>'
PATIENCE = {"timeout": 30_000}


@contextmanager
def chromium(require):
    require(shutil.which("chromium"), "no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def press(page, button):
    """Returns the message on the page that follows, if it has one."""
    with page.expect_navigation():
        page.get_by_role("button", name=button, exact=True).click()
    return " ".join(page.locator("#message").all_inner_texts())


def answer(page, verdict, note=""):
    page.get_by_label(verdict, exact=True).check()
    page.get_by_label("Note").fill(note)
    return press(page, "Answer")


class Client:
    """It keeps its cookie, sends its own origin unless told otherwise, and follows no redirect."""

    def __init__(self, url):
        self.url, self.cookie = url, ""

    def send(self, method, path, form=None, headers=None):
        headers = {"Cookie": self.cookie} | ({"Origin": self.url} if headers is None else headers)
        with closing(HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as connection:
            connection.request(method, path, form and urlencode(form), headers)
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def log_in(self, token, name="Night shift"):
        response = self.send("POST", "/login", {"name": name, "token": token})
        self.cookie = response.headers.get("Set-Cookie", "").partition(";")[0]
        return response

    def words(self, path):
        """A page's text."""
        main = self.send("GET", path).text.partition("<main")[2]
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())

    def act(self, path, **form):
        """The text of the page that follows. Unless given `seen`, it sends the latest version."""
        form = {"seen": self.seen(path, **form)} | form
        return self.words(self.send("POST", path, form).headers["Location"])

    def seen(self, path, **form):
        """The version in the forms of this action's page."""
        page = self.send("GET", ACTIONS[path].page.format_map(form)).text
        return html.unescape(re.search('name="seen" value="([^"]*)', page)[1])
