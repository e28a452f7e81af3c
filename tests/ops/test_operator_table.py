"""The manual lists the operators that there are."""

import subprocess
import sys

from tests.ops.operator_table import PAGE


def test_the_table_of_operators_is_current():
    # In this process, the update rules of other tests have become operators too.
    code = "from tests.ops.operator_table import current_page; print(ascii(current_page()))"
    page = subprocess.check_output([sys.executable, "-c", code], cwd=PAGE.parents[1], text=True)
    is_current = page.strip() == ascii(PAGE.read_text(encoding="utf-8"))
    assert is_current, "Run: python -m tests.ops.operator_table"
