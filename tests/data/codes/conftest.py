import re

import pytest

from ase_uq import read_dataset

AS_SAVED = {
    "plain": lambda text: text,
    "windows": lambda text: text.replace(b"\n", b"\r\n"),
    "marked": lambda text: b"\xef\xbb\xbf" + text,
    "padded": lambda text: text.replace(b"\n", b"  \n"),
    "unended": lambda text: text.rstrip(b"\n"),
    "no leading zeros": lambda text: re.sub(rb"(?<= )(-?)0\.(?=\d)", rb" \1.", text),
}


@pytest.fixture(params=AS_SAVED)
def saved(request, cases, tmp_path):
    """Gives a copy of a case. A single file gets a name that says nothing, unless it needs one."""

    def copy(name):
        source = cases / name
        target = tmp_path / (name if source.suffix in (".cif", ".xyz") else "job.out")
        for file in filter(type(source).is_file, [source, *source.rglob("*")]):
            path = tmp_path / file.relative_to(source) if source.is_dir() else target
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(AS_SAVED[request.param](file.read_bytes()))
        return tmp_path if source.is_dir() else target

    return copy


@pytest.fixture
def changed(cases, tmp_path):
    """Reads a case in which patterns are replaced."""

    def read(name, *pairs, **options):
        text = (cases / name).read_text()
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert re.search(old, text)
            text = re.sub(old, new, text)
        path = tmp_path / (name if name.endswith((".cif", ".xyz")) else "job")
        path.write_text(text)
        return read_dataset(path, **options)

    return read
