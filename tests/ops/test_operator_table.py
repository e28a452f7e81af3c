"""The manual lists the operators that there are."""

from tests.ops.operator_table import PAGE, current_page


def test_the_table_of_operators_is_current():
    is_current = PAGE.read_text(encoding="utf-8") == current_page()
    assert is_current, "Run: python -m tests.ops.operator_table"
