import logging

import numpy as np
import pytest

from scene4d.report.metric_names import describe_metric
from scene4d.report.page import collect_figures, write_report
from scene4d.report.problems import collect_warnings, list_problems

IMAGE = np.zeros((2, 2, 3), np.uint8)


def test_users_text_is_escaped(tmp_path):
    text = '"><script>alert(1)</script>'

    write_report(
        tmp_path, text, {text: 0.5, "a/b/c": 1}, {text: [text]}, {text: IMAGE}, [text], {text: [[text], [text]]}
    )

    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == 13
    assert "data:image/png;base64," in page


def test_figures_are_collected_only_within_the_block(tmp_path):
    with collect_figures() as figures:
        write_report(tmp_path, "", {}, {}, {"inside": IMAGE})
    write_report(tmp_path, "", {}, {}, {"outside": IMAGE})
    assert list(figures) == ["inside"]


def test_no_metric_wraps_or_overflows(tmp_path, browser):
    metrics = {f"baseline_trajectory/ate_unaligned_cm_{index}": 0.4721 for index in range(9)}
    write_report(tmp_path, "", metrics, {}, {})
    page = browser.new_page(viewport={"width": 1200, "height": 800})

    page.goto((tmp_path / "report.html").as_uri())

    rows = [row.bounding_box() for row in page.locator("tr").all()]
    assert len(rows) == 9
    assert all(row["height"] < 40 and row["x"] + row["width"] <= 1151 for row in rows)


def test_problems_and_named_headlines_precede_the_figures(tmp_path):
    metrics = {
        "map/gaussians": 12345,
        "trajectory/ate_cm": 1.2,
        "trajectory/ate_rigid_cm": 3.456,
        "trajectory/tracked": 0.75,
    }
    protocol = {"frames": 20, "untracked frames": [3, 4, 5, 6, 12]}

    with collect_warnings():
        for _ in range(2):
            logging.getLogger("scene4d.freeocc").warning("The scale is %s.", "arbitrary")
        write_report(tmp_path, "", metrics, protocol, {"plan": IMAGE})

    page = (tmp_path / "report.html").read_text()
    expected_texts = [
        "5 of 20 frames were not tracked and are left out: 3-6, 12.",
        "The scale is arbitrary.",
        "Frames tracked<b>75.0%",
        "Position error (ATE)<b>3.46 cm",
        "<img",
        "12,345",
    ]
    assert [page.count(text) for text in expected_texts] == [1] * len(expected_texts)
    assert sorted(expected_texts, key=page.index) == expected_texts
    assert list_problems({"trajectory/tracked": 1.0, "scenes/failed": 0}, {"untracked frames": []}) == []


def test_limits_of_the_metrics_are_problems():
    metrics = {"scenes/failed": 1, "scenes/mapped": 7, "trajectory/ate_cm": float("nan")}

    problems = list_problems(metrics, {"subset": "2 of 9 clips", "unreadable": ["a.jpg", "b.jpg"]})

    expected_parts = ["1 of 8 scenes", "trajectory/ate_cm", "2 of 9 clips", "a.jpg; b.jpg"]
    assert all(part in problem for part, problem in zip(expected_parts, problems, strict=True))


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("baseline_depth/abs_rel_aligned", "Baseline: Depth error (AbsRel), median-scaled = 50.0%"),
        ("detection/AP/traffic_cone", "Average precision: traffic cone = 50.0%"),
        ("occupancy/ray_iou@2", "RayIoU within 2 m = 50.0%"),
        ("render/psnr_static/after", "Render quality (PSNR), static pixels: after = 0.5 dB"),
        ("my_head/lane_error", "My head: lane error = 0.5"),
    ],
)
def test_variants_and_unknown_metrics_get_readable_names(key, expected):
    description = describe_metric(key)
    assert f"{description.name} = {description.format_value(0.5)}" == expected
