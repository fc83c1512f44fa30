"""The browser and the rendered page that the report's tests share."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.conftest import skip_unavailable
from tests.frontend_helpers import run_cli
from tests.frontends.report.firefox import launch_firefox
from tests.frontends.report.sales import write_sales_file


@pytest.fixture(scope="package")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        skip_unavailable("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_page(browser):
    """A function that opens an HTML file, and checks that it loads nothing and logs no error."""
    pages, events = [], []

    def open_file(path):
        page = browser.new_page()
        pages.append(page)
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error.message))
        page.goto(path.as_uri())
        return page

    yield open_file
    assert [event for event in events if not event.startswith(("data:", "blob:"))] == [
        page.url.partition("#")[0] for page in pages
    ]
    for page in pages:
        page.close()


@pytest.fixture(scope="package")
def sales_report(tmp_path_factory):
    """The path of the report of sales.csv, which is in the same directory."""
    directory = tmp_path_factory.mktemp("sales")
    write_sales_file(directory / "sales.csv")
    arguments = "--columns", "amount,rate", "--report", directory / "r.html"
    run_cli("detect", directory / "sales.csv", *arguments)
    return directory / "r.html"


@pytest.fixture
def firefox(tmp_path):
    """A headless Firefox that saves downloads in `tmp_path`."""
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if not executable:
        skip_unavailable("Firefox")
    with launch_firefox(executable, tmp_path) as session:
        yield session
