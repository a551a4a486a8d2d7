"""The report in Chromium. Every test also fails on a console message or a network request."""

import re
import shutil

import pytest

import sqltree
from tests.support.paths import PENGUINS
from tests.support.report_pages import FIND_MISPLACED_CARDS_JS, READ_ALL_PANELS_JS

playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
expect = playwright.expect
expect.set_options(timeout=30_000)
CHROMIUM = shutil.which("chromium")
pytestmark = [
    pytest.mark.outside,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"),
]

CART = {"algorithm": "cart", "prune": "none"}
CLASSES = ["</script><img src=x onerror=alert(1)>", "批准", "refusé"]
REGIONS = [
    "</script>",
    "<!--",
    "a&amp;b",
    "{{7*7}}",
    "chef''s",
    "北京市",
    "Zürich",
    "Москва",
    "W" * 45,
    "on and " * 9,
]
COLUMN = "<i>地区</i>"


@pytest.fixture(scope="module")
def db():
    with sqltree.connect() as session:
        session.engine.fetch_all(f"CREATE TABLE birds AS FROM read_csv('{PENGUINS}', nullstr = ['', 'NA'])")
        session.engine.fetch_all(
            f"""CREATE TABLE loans AS SELECT ['{"', '".join(REGIONS)}'][1 + i % 10] AS "{COLUMN}", 'p' || i // 10 AS product,
            {CLASSES}[1 + (i % 10 + i // 10) % 3] AS "</title>" FROM range(60) t(i)"""
        )
        yield session


@pytest.fixture(scope="module")
def small_tree(db):
    return db.train("birds", "species", **CART, max_depth=3, min_leaf=5)


@pytest.fixture(scope="module")
def multiway_tree(db):
    model = db.train("loans", "</title>", algorithm="id3")
    assert model.n_leaves == 60
    return model


@pytest.fixture(scope="module")
def browser_page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        yield browser.new_page()
        browser.close()


@pytest.fixture
def open_page(browser_page, tmp_path):
    """Yield a function that opens HTML in the browser. Fail afterwards on any console message or request."""
    problems = []
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error),
        "request": lambda request: request.url.startswith(tmp_path.as_uri()) or problems.append(request.url),
    }
    for event, listener in listeners.items():
        browser_page.on(event, listener)

    def load_html(content, name="report.html", width=1440):
        (tmp_path / name).write_text(content, encoding="utf-8")
        browser_page.set_viewport_size({"width": width, "height": 860})
        browser_page.goto("about:blank")
        browser_page.goto((tmp_path / name).as_uri())
        if name == "report.html":
            browser_page.wait_for_selector(".card")
        return browser_page

    yield load_html
    for event, listener in listeners.items():
        browser_page.remove_listener(event, listener)
    assert problems == []


def expand_all_nodes(page):
    if page.is_visible("#depth"):
        page.press("#depth", "End")
    return page


def locate_card(page, node):
    return page.locator(f".card[title='Node {node}']")


def test_mouse_expands_selects_shades_zooms_and_copies(open_page, small_tree):
    page, nodes = open_page(small_tree.report().html), small_tree.tree.nodes
    expect(page.locator(".card")).to_have_count(len(nodes))
    page.fill("#depth", "1")
    expect(page.locator(".card")).to_have_count(3)
    locate_card(page, 1).locator(".toggle").click()
    locate_card(page, 2).click()
    expect(page.locator(".card")).to_have_count(5)
    panel = page.inner_text("#details")
    assert panel.startswith("Node 2") and all(
        candidate.feature.name in panel for candidate in nodes[2].candidates
    )

    page.select_option("#shade", label="Chinstrap")
    expect(locate_card(page, 2)).to_contain_text(
        f"{nodes[2].class_counts[1] / nodes[2].row_count:.1%} Chinstrap"
    )
    fills = [
        locate_card(page, node).evaluate("card => getComputedStyle(card).backgroundColor") for node in (1, 2)
    ]
    assert fills[0] != fills[1]

    width = locate_card(page, 0).bounding_box()["width"]
    page.click("#zoom-in")
    page.click("#zoom-in")
    before = locate_card(page, 0).bounding_box()
    assert before["width"] == pytest.approx(width * 1.25**2, abs=1)
    page.mouse.move(60, 190)
    page.mouse.down()
    page.mouse.move(110, 190)
    page.mouse.up()
    assert locate_card(page, 0).bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=2)

    page.click("#copy")
    page.press("#search", "ControlOrMeta+v")
    assert page.input_value("#search").split() == page.inner_text("#sql").split()


def test_keyboard_reaches_nodes_and_tabs(open_page, small_tree):
    page = open_page(small_tree.report().html)

    def press_keys(*keys):
        """Press `keys`, and return the title or id of the element that then has the focus."""
        for key in keys:
            page.keyboard.press(key)
        return page.evaluate("document.activeElement.title || document.activeElement.id")

    assert press_keys("Tab", "ArrowRight") == "tab-segments"
    expect(page.locator("#view-segments")).to_be_visible()
    assert press_keys("Home", "Tab", "Tab", "Home", "Tab", "Tab") == "Node 0"
    assert press_keys("ArrowRight", "ArrowRight", "ArrowRight", "ArrowDown") == "Node 2"
    expect(page.locator("#details h2")).to_have_text("Node 2")
    assert press_keys("ArrowLeft", "ArrowLeft") == "Node 1"
    expect(locate_card(page, 1)).to_have_attribute("aria-expanded", "false")
    assert press_keys("Home", "Enter", "End") == "Node 0"
    assert press_keys("/") == "search"


def test_search_finds_collapsed_nodes_and_user_data_is_escaped(open_page, multiway_tree):
    page = open_page(multiway_tree.report(title="<b>Prêts</b>").html)
    page.fill("#depth", "0")
    page.fill("#search", "zurich")
    page.press("#search", "Enter")
    expect(page.locator("[aria-selected=true].card")).to_contain_text(f"\"{COLUMN}\" = 'Zürich'")
    page.fill("#search", "node 40")
    page.press("#search", "Enter")
    expect(locate_card(page, 40)).to_be_in_viewport()
    page.fill("#search", "批准")
    page.press("#search", "Enter")
    page.press("#search", "Enter")
    expect(page.locator("#matches")).to_have_text(re.compile(r"2 of \d\d"))
    page.fill("#search", "nowhere")
    expect(page.locator("#matches")).to_have_text("No match")

    conditions = set(expand_all_nodes(page).locator(".condition").all_inner_texts())
    assert {f"\"{COLUMN}\" = '{region}'" for region in REGIONS} <= conditions
    assert set(page.locator("#legend li").all_inner_texts()) == set(CLASSES)
    assert (page.title(), page.locator("img, h1 b, .condition i, td i:not([style])").count()) == (
        "<b>Prêts</b>",
        0,
    )


def test_search_moves_only_on_enter_and_zooms_in(open_page, multiway_tree):
    page = expand_all_nodes(open_page(multiway_tree.report().html))
    page.click("#zoom-fit")
    page.locator("#search").press_sequentially("node 40")
    expect(page.locator("#details h2")).to_have_text("Node 0")
    assert locate_card(page, 40).bounding_box()["width"] < 50
    page.press("#search", "Enter")
    assert locate_card(page, 40).bounding_box()["width"] > 150
    expect(locate_card(page, 40)).to_be_in_viewport()
    expect(locate_card(page, 40)).to_contain_text("#40")


def test_back_and_reload_keep_the_node_and_keys_work_after_a_drag(open_page, small_tree):
    page = open_page(small_tree.report().html)
    locate_card(page, 2).click()
    page.click("#tab-segments")
    page.reload()
    expect(page.locator("#view-segments")).to_be_visible()
    page.go_back()
    expect(page.locator("#details h2")).to_be_visible()
    expect(page.locator("#details h2")).to_have_text("Node 2")
    page.mouse.move(60, 190)
    page.mouse.down()
    page.mouse.move(110, 190)
    page.mouse.up()
    page.keyboard.press("ArrowUp")
    expect(locate_card(page, 1)).to_be_focused()


def test_numbers_fit_the_panel_and_a_phone_shows_the_rates(open_page, db):
    html = db.train("birds", "species", algorithm="chaid", label="Gentoo").report().html
    page = open_page(html, width=1280)
    expect(page.locator(".stacked tbody tr").first).to_contain_text("chosen")
    assert page.locator("#panel .scroller").evaluate_all(
        "all => all.every((e) => e.scrollWidth <= e.clientWidth)"
    )
    page = open_page(html, width=390)
    locate_card(page, 0).click(position={"x": 20, "y": 10})
    expect(page.locator("#details table").first).to_be_in_viewport(ratio=0.99)
    page.click("#tab-segments")
    expect(page.locator("#view-segments .meter b").first).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_chinese_text_renders_with_cjk_font(open_page, multiway_tree):
    page = expand_all_nodes(open_page(multiway_tree.report().html))
    cdp_session = page.context.new_cdp_session(page)
    root = cdp_session.send("DOM.getDocument")["root"]["nodeId"]
    cdp_session.send("CSS.enable")
    node_ids = cdp_session.send("DOM.querySelectorAll", {"nodeId": root, "selector": ".condition"})["nodeIds"]
    chinese_index = next(
        index for index, text in enumerate(page.locator(".condition").all_inner_texts()) if "北京市" in text
    )
    fonts = cdp_session.send("CSS.getPlatformFontsForNode", {"nodeId": node_ids[chinese_index]})["fonts"]
    cdp_session.detach()
    assert [font["glyphCount"] for font in fonts if "CJK" in font["familyName"]] == [5]


@pytest.mark.parametrize(
    ("table", "target", "options", "weight_sql"),
    [
        ("birds", "sex", CART | {"max_depth": 3}, "1"),  # surrogates, and rows with no target
        ("birds", "species", {"algorithm": "c45", "features": ["sex", "bill_depth_mm"]}, "sqltree_part"),
        ("birds", "body_mass_g", {"task": "regression", "weight": "year", "max_depth": 3}, "year"),
        ("birds", "species", {"algorithm": "c45", "rules": True}, "1"),
        ("loans", "</title>", {"algorithm": "id3"}, "1"),
    ],
    ids=["surrogates", "fractional", "weighted regression", "rule set", "multiway"],
)
def test_node_queries_match_counts_and_labels_do_not_overlap(
    open_page, db, table, target, options, weight_sql
):
    model = db.train(table, target, **options)
    page = expand_all_nodes(open_page(model.report(table=table).html))
    panels = page.evaluate(READ_ALL_PANELS_JS)
    assert len(panels) > model.n_leaves > 2
    for count_text, query in panels:
        [(count,)] = db.engine.fetch_all(
            f"SELECT sum({weight_sql if weight_sql in query or weight_sql == 'year' else 1}) FROM ({query})"
        )
        assert (count or 0) == pytest.approx(float(count_text.replace(",", "")), abs=0.006), query
    assert page.evaluate(FIND_MISPLACED_CARDS_JS, ".card") == []
    svg_page = open_page(f"<meta charset=utf-8><link rel=icon href=data:,>{model.to_svg()}", "svg.html")
    assert svg_page.evaluate(FIND_MISPLACED_CARDS_JS, ".card") == []


def test_overlap_check_detects_overflowing_label(open_page, small_tree):
    page = open_page(small_tree.report().html)
    locate_card(page, 1).evaluate("card => card.style.cssText = 'width: 60px; white-space: nowrap'")
    assert len(page.evaluate(FIND_MISPLACED_CARDS_JS, ".card")) == 1


def test_every_tab_shows_evaluation_metrics(open_page, db):
    models = {"<b>deep</b>": db.train("birds", "sex", algorithm="cart", prune="one_se")}
    models["stump"] = db.train("birds", "sex", **CART, max_depth=1)
    profit = {"male": {"tag": 5, "skip": 0}, "female": {"tag": -4, "skip": 0}}
    evaluation = db.evaluate(models["<b>deep</b>"], "birds", profit=profit)
    page = open_page(db.report(models, "birds", profit=profit).html)
    stump_gain = db.evaluate(models["stump"], "birds").gain_at(0.2)
    expected = {
        "Segments": models["<b>deep</b>"].rules()["rule"][0],
        "Importance": f"{models['<b>deep</b>'].importance()['share'][0]:.1%}",
        "Pruning": "chosen",
        "Accuracy": "\t".join(map(str, ["female", *evaluation.confusion.loc["female"]])),
        "Gains and lift": f"hold {evaluation.gain_at(0.2):.1%} (<b>deep</b>), {stump_gain:.1%} (stump)",
        "ROC": f"<b>deep</b> (AUC {evaluation.auc:.3f})",
        "Calibration": f"{evaluation.calibration['observed'][0]:.1%}",
        "Profit": f"{evaluation.profit_curve()['profit'].max():,.0f}",
        "Comparison": f"Accuracy\t{evaluation.accuracy:.1%}\t{db.evaluate(models['stump'], 'birds').accuracy:.1%}",
        "About": "rows left out",
    }
    assert page.get_by_role("tab").all_inner_texts() == ["Tree", *expected]
    for name, text in expected.items():
        page.get_by_role("tab", name=name).click()
        assert text in page.get_by_role("tabpanel").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 1440

    page.click("#tab-segments")
    page.get_by_role("button", name="Rows", exact=True).click()
    largest = max(models["<b>deep</b>"].tree.leaves, key=lambda leaf: leaf.row_count)
    page.locator("[data-node]").first.click()
    expect(locate_card(page, largest.id)).to_be_focused()


def test_large_tree_starts_collapsed_and_draws_only_expanded_nodes(open_page, db):
    rows = "SELECT i // 50 AS a, i % 50 AS b, hash(i) % 2 AS y FROM range(2000) t(i)"
    model = db.train(rows, "y", algorithm="id3", categorical=["a", "b"])
    page = open_page(model.report().html)
    assert model.n_leaves == 2000 and page.locator(".card").count() <= 51
    page.fill("#search", "#2030")
    page.press("#search", "Enter")
    expect(locate_card(page, 2030)).to_be_in_viewport()
    assert page.locator(".card").count() <= 101


def test_tree_picker_switches_ensemble_tree(open_page, db):
    options = {"algorithm": "boosting", "n_trees": 3, "max_depth": 2, "early_stopping": 3}
    model = db.train("birds", "species", **options)
    page = open_page(model.report().html)
    page.select_option("#picker", index=4)
    increments = [float(text) for text in page.locator(".statistics b").all_inner_texts()]
    assert increments == pytest.approx([node.value for node in model.trees[4].nodes], abs=0.001)
    page.click("#tab-ensemble")
    expect(page.get_by_role("img", name="Learning curve")).to_be_visible()


def test_two_reports_in_one_notebook_are_isolated(open_page, small_tree, multiway_tree):
    page = open_page(
        f"<meta charset=utf-8><link rel=icon href=data:,>{small_tree._repr_html_()}{multiway_tree._repr_html_()}",
        "n.html",
    )
    first, second = (page.locator("iframe").nth(index).content_frame for index in (0, 1))
    locate_card(first, 0).locator(".toggle").click()
    expect(first.locator(".card")).to_have_count(1)
    expect(second.locator("h1")).to_have_text("What predicts </title>")
    expect(locate_card(second, 1)).to_be_visible()
