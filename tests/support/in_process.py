"""Running `scene4d` in the test's process, which avoids importing torch again."""

import json

import pytest

from scene4d.cli import main


def run_command(*arguments, out):
    """Run the command into the directory `out`, and return the content of its `metrics.json`."""
    main([*map(str, arguments), f"out={out}"])
    return json.loads((out / "metrics.json").read_text())


def get_error_message(*arguments):
    """Assert that the command exits with a one-line error message, and return it."""
    with pytest.raises(SystemExit) as exit_request:
        main(list(map(str, arguments)))
    message = exit_request.value.code
    assert isinstance(message, str)
    assert len(message.splitlines()) == 1, message
    return message
