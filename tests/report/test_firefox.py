"""The report in Firefox, through Selenium: Playwright drives only its own build of Firefox."""

import shutil

import pytest

from tests.support.paths import PENGUINS
from tests.support.report_pages import FIND_MISPLACED_CARDS_JS, READ_ALL_PANELS_JS

webdriver = pytest.importorskip("selenium.webdriver", reason="needs Selenium")
ui = pytest.importorskip("selenium.webdriver.support.ui")
FIREFOX, GECKODRIVER = shutil.which("firefox-esr"), shutil.which("geckodriver")
pytestmark = [
    pytest.mark.outside,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not (FIREFOX and GECKODRIVER), reason="needs firefox-esr and geckodriver on the PATH"),
]


@pytest.fixture(scope="module")
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = FIREFOX
    for argument in ("--headless", "--width=1280", "--height=860"):
        options.add_argument(argument)
    with webdriver.Firefox(options, webdriver.FirefoxService(GECKODRIVER)) as driver:
        driver.implicitly_wait(30)
        yield driver


def find_element(driver, selector):
    return driver.find_element("css selector", selector)


def wait_for_selected_node(driver, node_id):
    script = "return document.querySelector('#details h2')?.textContent"
    ui.WebDriverWait(driver, 30).until(lambda _: driver.execute_script(script) == f"Node {node_id}")


def test_tree_is_drawn_and_answers_to_mouse_keys_search_and_history(firefox, db, tmp_path):
    db.engine.fetch_all(f"CREATE TABLE birds AS FROM read_csv('{PENGUINS}', nullstr = ['', 'NA'])")
    model = db.train("birds", "species", algorithm="cart", prune="none", max_depth=3, min_leaf=5)
    model.report(table="birds").save(tmp_path / "report.html")
    firefox.get((tmp_path / "report.html").as_uri())
    find_element(firefox, ".card[title='Node 1']").click()
    wait_for_selected_node(firefox, 1)
    background = find_element(firefox, "#viewport")
    drag = webdriver.ActionChains(firefox).move_to_element_with_offset(background, -400, -250)
    drag.click_and_hold().move_by_offset(40, 0).release().send_keys(webdriver.Keys.DOWN).perform()
    wait_for_selected_node(firefox, 2)
    find_element(firefox, "#search").send_keys("node 4", webdriver.Keys.ENTER)
    wait_for_selected_node(firefox, 4)
    firefox.refresh()
    wait_for_selected_node(firefox, 4)
    firefox.back()
    wait_for_selected_node(firefox, 2)

    assert firefox.execute_script(f"return ({FIND_MISPLACED_CARDS_JS})('.card')") == []
    panels = firefox.execute_script(f"return ({READ_ALL_PANELS_JS})()")
    assert len(panels) == len(model.nodes)
    for count_text, query in panels:
        assert db.engine.fetch_all(f"SELECT count(*) FROM ({query})") == [(int(count_text),)]
    for tab in firefox.find_elements("css selector", "[role=tab]")[1:]:
        tab.click()
        assert find_element(firefox, f"#{tab.get_attribute('aria-controls')} h2").is_displayed()
