"""SVG, DOT and colored terminal output."""

import shutil
import subprocess
from io import StringIO
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.console import Console

from sqltree import SqltreeError
from sqltree.report.node_style import GRAY, PALETTE, assign_class_colors
from tests.support.cli import invoke_cli
from tests.support.sample_models import MARKUP_VALUES, train_sample_model


def extract_svg_texts(svg):
    return ["".join(text.itertext()) for text in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_svg_and_dot_show_every_node_and_count_truncated_leaves():
    model = train_sample_model("tree")
    assert {f"{node.row_count:.0f} rows" for node in model.tree.nodes} <= set(
        extract_svg_texts(model.to_svg())
    )
    assert model.to_dot().count("->") == len(model.tree.nodes) - 1
    truncation_texts = [text for text in extract_svg_texts(model.to_svg(max_depth=1)) if text.startswith("+")]
    assert sum(int(text.split()[0]) for text in truncation_texts) == model.n_leaves
    with pytest.raises(SqltreeError, match="max_depth must be a whole number of at least 0, not -1"):
        model.to_svg(max_depth=-1)


def test_ensemble_rendering_requires_tree_index():
    boosting = train_sample_model("boosting")
    assert boosting.to_dot(tree=4).count("->") == len(boosting.trees[4].nodes) - 1
    with pytest.raises(SqltreeError, match=r"has 3 trees\. Choose one with tree="):
        train_sample_model("forest").to_svg()


def test_svg_escapes_user_data():
    expected = {f"\"<x>\" = '{value}'" for value in [*MARKUP_VALUES, "bell\\x07"]}
    assert expected <= set(extract_svg_texts(train_sample_model("markup").to_svg()))


@pytest.mark.outside
@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_dot_escapes_user_data_for_graphviz():
    source = train_sample_model("markup").to_dot().encode()
    process = subprocess.run(["dot", "-Tsvg"], input=source, capture_output=True)
    assert (process.returncode, process.stderr) == (0, b"")
    assert {f"\"<x>\" = '{value}'" for value in MARKUP_VALUES} <= set(extract_svg_texts(process.stdout))


@pytest.mark.parametrize("name", ["tree", "rules", "forest", "markup"])
def test_colored_output_has_same_text_as_plain_output(name):
    model = train_sample_model(name)
    console = Console(
        file=StringIO(), force_terminal=True, color_system="truecolor", soft_wrap=True, record=True
    )
    console.print(model)
    assert "\x1b[" in console.file.getvalue()
    assert console.export_text().replace("■", "").replace("·", "").split() == str(model).split()


@pytest.mark.parametrize(("overrides", "is_colored"), [({}, False), ({"FORCE_COLOR": "1"}, True)])
def test_show_command_uses_color_only_on_terminal(overrides, is_colored):
    environment = {"FORCE_COLOR": None, "NO_COLOR": None, "TTY_COMPATIBLE": None, "TERM": "xterm-256color"}
    result = invoke_cli("show", "-", stdin=train_sample_model("tree").to_json(), env=environment | overrides)
    assert (result.exit_code, "\x1b[" in result.stdout) == (0, is_colored)


def test_palette_is_distinguishable_under_protanopia_and_deuteranopia():
    # The simulation matrices of Machado, Oliveira and Fernandes (2009), at full severity.
    protanopia = [
        [0.152286, 1.052583, -0.204868],
        [0.114503, 0.786281, 0.099216],
        [-0.003882, -0.048116, 1.051998],
    ]
    deuteranopia = [
        [0.367322, 0.860646, -0.227968],
        [0.280085, 0.672501, 0.047413],
        [-0.01182, 0.04294, 0.968881],
    ]

    def compute_min_distance(colors):
        linear_rgb = (np.array([list(bytes.fromhex(color[1:])) for color in colors]) / 255) ** 2.2
        simulations = [
            (linear_rgb @ np.transpose(matrix)).clip(0, 1) ** (1 / 2.2)
            for matrix in (protanopia, deuteranopia)
        ]
        pairs = np.triu_indices(len(colors), 1)
        return min(np.linalg.norm(rgb[:, None] - rgb, axis=2)[pairs].min() for rgb in simulations)

    assert compute_min_distance(PALETTE) > 0.15 > compute_min_distance(["#d62728", "#2ca02c"])


def test_rarest_classes_share_gray_when_palette_is_exhausted(db):
    source = "SELECT i AS x, 'c' || i AS y, i + 1 AS n FROM range(10) t(i)"
    model = db.train(source, "y", weight="n", algorithm="cart", max_depth=1, prune="none")
    assert assign_class_colors(model) == [GRAY] * 3 + list(PALETTE[:7])
    assert "3 other classes" in extract_svg_texts(model.to_svg())
