"""Tests of the HTML report of `inspect --html`, rendered in a browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import graphkiln

MARKUP_NAME = "</script><b>x"
SCALE_RELU = """
    (float[n, 3] x) => (float[n, 3] y) <float[3] factor = {1, 2, 3}, float[3] offset = {4, 5, 6}>
    { [times] m = Mul(x, factor) [plus] s = Add(m, offset) [rectify] y = Relu(s) }
"""
CONTROL = """
    (float[3] x, int64 count, bool flag) => (float[3] y, float[1] fixed, float[3] x) {
        fixed = Constant<value = float[1] {7}>()
        z = If(flag) <
            then_branch = yes () => (float[3] a) { [sine] a = Sin(x) },
            else_branch = no () => (float[3] b) { b = Cos(x) }
        >
        y = Loop(count, flag, z) <body = body (int64 i, bool go, float[3] s) => (bool on, float[3] t) {
            on = Identity(go) [step] t = Add(s, x)
        }>
    }
"""


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def report_page(browser, cli, tmp_path):
    """Yield a function that opens a model's report in `browser`.

    At teardown, assert that no script failed and no other URL was loaded.
    """
    page, path, errors = browser.new_page(), tmp_path / "page.html", []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))

    def open_page(model, *options):
        cli.expect_success("inspect", model, "--html", path, *options)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not errors


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_kernel_link_highlights_original_nodes(report_page, model_file):
    page = report_page(model_file(SCALE_RELU))
    page.click("nav >> text=passes")
    assert get_texts(page, "#passes tr:has(td:text-is('scale-activation')) td")[2:5] == ["1", "3", "2"]
    page.click("nav >> text=kernels")
    page.click("#kernels td:nth-child(2) button")
    assert get_texts(page, "#before .marked .title") == ["mul 3", "add 3", "clamp"]
    assert get_texts(page, "#after .marked .title") == ["scale 3 3"]
    cluster, node = (page.locator(f"#after {shape} rect").bounding_box() for shape in (".cluster", ".marked"))
    assert cluster["y"] < node["y"] < node["y"] + node["height"] < cluster["y"] + cluster["height"]


def test_names_are_escaped_in_every_view(report_page, model_file, tmp_path):
    names = {"x": MARKUP_NAME, "y": "<!--<script>$data\\N", "rectify": '"><img src=x>'}
    model = model_file(SCALE_RELU, rename=names).rename(tmp_path / "<b>.onnx")
    page = report_page(model, "--profile")
    assert f"{MARKUP_NAME}: float32(n, 3)" in get_texts(page, "#details dd")
    assert f"input {MARKUP_NAME}" in get_texts(page, "#after .title")
    page.fill("#search", "<img")
    page.click("#details dd button")
    assert {names["y"], names["rectify"]} <= set(get_texts(page, "#details dd"))
    assert page.title() == "<b>.onnx"
    assert (page.locator("b, img").count(), page.locator("script").count()) == (0, 2)


def test_profile_lists_each_kernel_in_table_and_roofline(report_page, digits_path, digits_input_path):
    page = report_page(digits_path, "--profile", "--input", digits_input_path)
    page.click("nav >> text=profile")
    model = graphkiln.load(digits_path)
    assert sorted(get_texts(page, "#profile td:first-child")) == sorted({kernel.name for kernel in model.kernels})
    assert sum(float(share[:-1]) for share in get_texts(page, "#profile td:nth-child(6)")) == pytest.approx(100, abs=1)
    plotted = {title.partition(":")[0] for title in get_texts(page, "#roofline circle title")}
    assert plotted >= {kernel.name for kernel in model.kernels if kernel.kind == "conv"} != set()


def test_long_graph_is_drawn_in_linked_partitions(report_page, model_file):
    nodes = " ".join(f"[node{n}] t{n + 1} = Sin(t{n})" for n in range(400))
    page = report_page(model_file(f"(float[n] t0) => (y) {{ {nodes} [last] y = Add(t400, t0) }}"))
    assert page.locator("#before .node").count() < 200
    page.fill("#search", "last")
    page.click("#details dd:last-child button")
    assert get_texts(page, "#before .marked .title") == get_texts(page, "#after .marked .title") == ["add"]
    page.click("#before .link:has-text('from input')")
    assert get_texts(page, "#details h2") == ["input %0"]


def test_control_flow_subgraphs_are_drawn(report_page, model_file):
    page = report_page(model_file(CONTROL))
    for source, kind in {"sine": "sin", "step": "add"}.items():
        page.click(f"#after .node:has-text('{source}')")
        assert get_texts(page, "#details h2")[0].startswith(kind)
        assert {"kernel", "operands", "users"} <= set(get_texts(page, "#details dt"))


def test_profile_option_requires_html_option(cli, digits_path):
    assert "--html" in cli.expect_error("inspect", digits_path, "--profile", status=2)
