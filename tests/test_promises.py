"""The programs in each release's own docs and examples run on today's package. They are read from git.

Stored data is checked by the samples in tests/checkpoint, tests/schedules and tests/optim.
"""

import ast
import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.test_docs import EXAMPLE, run_examples
from tests.test_public_api import public_lines

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parent.parent
RELEASES = {"0.1.0": "c06c429"}
# 0.1.0 showed off its check on a masked mean, whose gradient is now right: see CHANGELOG.md's first row.
MENDED = """with pytest.raises(AssertionError, match="The gradient of 'weight' differs"):\n    """


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A release's files, without its package."""
    command = ["git", "archive", RELEASES[request.param], "README.md", "docs", "examples", "tests"]
    archive = subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return folder


def test_its_pages_run(release, tmp_path, monkeypatch):
    pages = [x for x in (release / "README.md", *release.glob("docs/*.md")) if EXAMPLE.search(x.read_text())]
    assert len(pages) > 10
    for page in pages:
        page.write_text(page.read_text().replace(MENDED, ""))
        (folder := tmp_path / page.name).mkdir()
        monkeypatch.chdir(folder)
        run_examples(page)


def test_its_examples_pass_its_own_tests(release):
    command = [sys.executable, "-m", "pytest", "--noconftest", "tests/test_examples.py"]
    ran = subprocess.run(command, cwd=release, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout


def test_its_names_and_options_remain(release):
    now = dict(map(parsed, public_lines()))
    for name, before in map(parsed, (release / "tests" / "public_api.txt").read_text().splitlines()):
        assert name in now
        if before is not None:
            positional, keywords = now[name]
            assert positional[: len(before[0])] == before[0], name
            assert {*positional, *keywords} >= set(before[1]), name


def parsed(line):
    """The name, and the names of its positional and keyword arguments if it has a signature."""
    name, opening, rest = line.partition("(")
    if not opening:
        return name, None
    arguments = ast.parse(f"def f({rest}: ...").body[0].args
    return name, ([x.arg for x in arguments.args], [x.arg for x in arguments.kwonlyargs])
