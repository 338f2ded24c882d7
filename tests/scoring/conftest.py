import csv
import io

import pytest

from gruserve.cli import main


@pytest.fixture
def predict(request, tmp_path, capsys):
    """Gives the rows that `gruserve predict` prints, or its message if it refuses."""
    models = request.getfixturevalue("zoo")

    def predict(model, content, *flags):
        file = tmp_path / "data.csv"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        status = main(["predict", str(models / model), str(file), "--device", "cpu", *map(str, flags)])
        printed = capsys.readouterr()
        assert status in (0, 2)
        return printed.err if status else list(csv.reader(io.StringIO(printed.out, newline="")))

    return predict
