import re
import shutil
from pathlib import Path

from conftest import train

import optomotor


def test_the_page_holds_its_charts_and_video_and_fetches_nothing(pole):
    page = Path(pole, "report.html").read_text()
    assert page.count("<svg") == 3
    assert re.findall(r'(?:src|href)="(?!#)(.{10})', page) == ["data:video"]
    assert "gae_lambda" in page


def test_seeds_make_one_band_and_other_settings_their_own_line():
    runs = [train("CartPole-v1", steps=3000, seed=seed, gamma=gamma) for seed, gamma in ((0, 0.9), (1, 0.9), (0, 0.5))]
    page = optomotor.report(*runs).read_text()
    assert re.findall(r'rowspan="(\d)"><i[^>]*></i>([^<]*)', page) == [
        ("2", "ppo gamma=0.9"),
        ("1", "ppo gamma=0.5"),
    ]
    assert page.count('<g id="FillBetweenPolyCollection') == 2


def test_a_users_text_stays_text(pole):
    for name in ("<b>$x^$", "plain"):
        shutil.copytree(pole, name)
    config = Path("plain/config.toml")
    config.write_text(config.read_text().replace("CartPole-v1", "<script>") + '"<img>" = "<u>"\n')
    for page in (optomotor.report("<b>$x^$", "plain").read_text(), optomotor.report("plain").read_text()):
        assert "&lt;script&gt;" in page
        assert not re.search(r"<(script>|img>|u>|b>\$)", page)


def test_an_unfinished_run_has_a_page(pole):
    shutil.copytree(pole, "run", ignore=shutil.ignore_patterns("result.json", "metrics.jsonl"))
    assert "has not finished" in optomotor.report("run").read_text()


def test_a_table_is_shown_with_its_policy_as_arrows():
    run = train("FrozenLake-v1", "q-table", steps=60_000, env={"is_slippery": False, "desc": ["SF", "HG"]})
    page = Path(run, "report.html").read_text()
    assert re.findall(r'235 / [\d.]+\)">(.)</td>', page) == ["→", "↓", "○", "★"]
    assert re.findall(r"class=best>([^<]*)", page) == ["0.99", "1"]
