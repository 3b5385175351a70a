"""docs/performance.md shows what benchmarks/results/ holds."""

from benchmarks import update_docs

ADVICE = "run python benchmarks/update_docs.py"


def test_the_tables_and_the_plot_are_up_to_date():
    assert update_docs.PAGE.read_text("utf-8") == update_docs.updated_page(), ADVICE
    assert ascii(update_docs.panels()).encode() in update_docs.PLOT.read_bytes(), ADVICE


def test_each_result_is_shown_once_and_says_where_it_comes_from():
    names = sorted(path.stem for path in update_docs.RESULTS.glob("*.csv"))
    assert names == sorted(
        name for _, name, _ in update_docs.BLOCK.findall(update_docs.updated_page())
    )
    for name in names:
        facts, rows = update_docs.read(name)
        assert facts.keys() >= {"hardware", "software", "commit"}, name
        assert ("command" in facts) != ("method" in facts), name
        assert len(set(map(len, rows))) == 1, name
