import re
from pathlib import Path

from selfcast.config.reference import reference

DOCS = Path(__file__).parent.parent / "docs"


def test_the_configuration_page_is_current():
    assert (DOCS / "configuration.md").read_text() == reference()


def test_the_method_pages_example_holds():
    exec(re.search(r"```python\n(.*?)```", (DOCS / "method.md").read_text(), re.DOTALL)[1])
