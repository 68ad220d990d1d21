"""Drives the system's Chromium or Firefox, through the driver that is on the PATH."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.serve.helpers import wait_until


def find_program(*names):
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        assert not os.environ.get("RWKV_RLHF_REQUIRE_BROWSER"), f"there is no {names[0]}"
        pytest.skip(f"needs {names[0]}")
    return path


def launch(name, downloads):
    if name == "chromium":
        options = webdriver.ChromeOptions()
        options.binary_location = find_program("google-chrome", "chromium")
        for flag in ["headless", "no-sandbox", "disable-component-update", "disable-quic"]:
            options.add_argument(f"--{flag}")
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
        return webdriver.Chrome(options, webdriver.ChromeService(find_program("chromedriver")))
    options = webdriver.FirefoxOptions()
    options.binary_location = os.path.realpath(find_program("firefox-esr", "firefox"))
    options.add_argument("--headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    return webdriver.Firefox(options, webdriver.FirefoxService(find_program("geckodriver")))


class Page:
    """The labelling page, as a person uses it."""

    def __init__(self, driver, downloads):
        self.driver, self.downloads, self.run = driver, downloads, driver.execute_script

    def __getitem__(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """The visible text of each element that matches."""
        return [each.text for each in self.driver.find_elements(By.CSS_SELECTOR, selector)]

    def type(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def sign_in(self, url):
        self.driver.get(url)
        self.type("Tester", Keys.ENTER)

    def wait_for(self, selector, text):
        wait_until(lambda: text in self[selector].text)

    def wait_until_done(self, count):
        """Waits until that many pairs are done, and the next can be answered."""
        self.wait_for("#count", f"{count} done")
        wait_until(lambda: self["[data-choice]"].is_enabled() or self["#finished"].text)

    def comment(self):
        return self["#comment"].get_property("value")
