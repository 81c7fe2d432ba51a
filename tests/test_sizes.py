import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchdebug._util.exceptions import OptionError
from torchdebug._util.sizes import GIB, MIB, format_size, parse_size


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("2GB", 2 * 10**9),
        ("2 gb", 2 * 10**9),
        ("2GiB", 2 * GIB),
        ("512m", 512 * MIB),
        ("1.5G", 3 * GIB // 2),
        (".5g", GIB // 2),
        ("80%", 8 * GIB),
        ("4096B", 4096),
        ("2000000", 2_000_000),
        (8 * GIB, 8 * GIB),
    ],
)
def test_sizes_are_read_as_people_type_them(typed, size):
    assert parse_size(typed).of(10 * GIB) == size


@pytest.mark.parametrize("typed", ["lots", "", "-1GB", "0", "0%", "120%", "1,5GB", "2 GB more", "nan", True])
def test_what_is_no_size_is_refused_with_an_example(typed):
    with pytest.raises(OptionError, match="%"):
        parse_size(typed)


@pytest.mark.parametrize(("typed", "meant"), [("8", "8GB"), (8, "8GB"), (0.8, "80%"), ("16000", "16000MB")])
def test_a_small_number_needs_a_unit(typed, meant):
    with pytest.raises(OptionError, match=f"needs a unit.*{meant}"):
        parse_size(typed)


@given(st.integers(1, 2**45))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)).of(0) == pytest.approx(size, rel=0.006)
