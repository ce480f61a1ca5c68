import runpy
from pathlib import Path


def test_operators_page_matches_registries():
    generator = runpy.run_path(Path(__file__).parents[2] / "docs/generate_operators.py")
    assert generator["PAGE_PATH"].read_text(encoding="utf-8") == generator["render_page"](), (
        "run docs/generate_operators.py"
    )
