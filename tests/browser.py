"""Headless Chromium, with every host name unresolvable and its requests logged."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1150,900"
)


@contextmanager
def opened(page):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    for flag in (*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", *as_root):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    # Given a driver, Selenium does not start its manager, which downloads and reports usage.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        chromium.get("about:blank")
        chromium.get_log("performance")
        chromium.get(page.as_uri())
        yield chromium


def requested(chromium):
    events = (json.loads(entry["message"])["message"] for entry in chromium.get_log("performance"))
    sent = (event for event in events if event["method"] == "Network.requestWillBeSent")
    return [event["params"]["request"]["url"] for event in sent]
