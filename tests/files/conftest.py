import pytest


@pytest.fixture
def write_file(tmp_path):
    """Write text, or a data frame as CSV, and return the path."""

    def write(content, name="table.csv", **options):
        text = content if isinstance(content, str) else content.to_csv(index=False, **options)
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return write
