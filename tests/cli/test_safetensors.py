"""save accepts exactly the files that the safetensors package accepts, and reads them alike."""

import random
import re
import shutil
import struct
from pathlib import Path

import pytest
import safetensors

from .files import decode_tensors, framed, read_tensors, write_safetensors
from .program import DAMAGED, USAGE

DTYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "C64 F64 I64 U64",
}
BITS = {dtype: bits for bits, dtypes in DTYPES_BY_BITS.items() for dtype in dtypes.split()}


def entry(dtype='"U8"', shape="[4]", offsets="[0,4]", extra=""):
    return f'{{"dtype":{dtype},"shape":{shape},"data_offsets":{offsets}{extra}}}'


def members(*texts, size=4):
    return framed("{" + ",".join(texts) + "}", bytes(range(size)))


def one(size=4, **fields):
    return members(f'"a":{entry(**fields)}', size=size)


def empty(shape):
    return one(shape=shape, offsets="[0,0]", size=0)


def named(name):
    return members(f'"{name}":{entry()}')


def with_metadata(value):
    return members(f'"__metadata__":{value}', A)


def second(offsets, size, shape="[4]", name="b"):
    return members(A, f'"{name}":{entry(shape=shape, offsets=offsets)}', size=size)


def around(before, after):
    return framed(before + b"{" + A.encode() + b"}" + after, bytes(4))


A = f'"a":{entry()}'
CASES = {
    "plain": one(),
    "no tensors": members(size=0),
    "no tensors but data": members(),
    "only metadata": members('"__metadata__":{"a":"b"}', size=0),
    "no header": framed(""),
    "seven bytes": bytes(7),
    "header past the end": struct.pack("<Q", 99) + b"{}",
    "header of 2^63": struct.pack("<Q", 2**63) + b"{}",
    "header of 2^64-1": struct.pack("<Q", 2**64 - 1) + b"{}",
    **{f"root {text}": framed(text) for text in ["[]", "null", "1", '"a"', "{", " ", "[null,{}]"]},
    **{f"led by {text}": around(text, b"") for text in [b" ", b"\n\t\r", b"\xef\xbb\xbf", b"\0"]},
    **{
        f"padded with {text}": around(b"", text)
        for text in [b"   ", b"\n\t\r", b"\0", b"\0x", b" \0", b"\f", b"{}", b"//", b"\xff"]
    },
    "trailing comma": members(A, ""),
    "name not UTF-8": named("X").replace(b"X", b"\xff"),
    "name overlong UTF-8": named("XX").replace(b"XX", b"\xc0\x80"),
    **{
        f"name {name!a}": named(name)
        for name in ["", "é😀", "../../x", "/", "a:b", "\t", "\x7f", "__metadata__"]
        + [r"\u0000", r"\ud83d\ude00", r"\ud83d", r"\ude00", r"\x", r"\/", r"\u005f_metadata__"]
    },
    "name twice, same entry": members(A, A),
    "name twice, both ranges": second("[4,8]", 8, name="a"),
    "name twice, first range wrong": members(f'"a":{entry(offsets="[7,9]")}', A),
    "name twice, last range wrong": members(A, f'"a":{entry(offsets="[7,9]")}'),
    "name twice, first malformed": members('"a":1', A),
    "name twice, other dtype": members(A, '"a":' + entry(dtype='"F32"', shape="[1]")),
    **{
        f"metadata {value}": with_metadata(value)
        for value in ["null", "{}", "[]", '"a"', "1", '{"a":1}', '{"a":null}', '{"a":{}}']
        + ['{"":""}', '{"a":"1","a":"2"}', '{"a":1,"a":"2"}', r'{"a":"\u0000"}']
    },
    "metadata last": members(A, '"__metadata__":{"a":"b"}'),
    "metadata twice": members('"__metadata__":{}', '"__metadata__":{}', A),
    "metadata null twice": members('"__metadata__":null', '"__metadata__":null', A),
    **{
        f"entry {value}": members(f'"a":{value}')
        for value in ["null", "{}", "[]", '["U8",[4],[0,4]]', '["U8",[4]]', '["U8",[4],[0,4],1]']
        + ['{"shape":[4],"data_offsets":[0,4]}', '{"dtype":"U8","data_offsets":[0,4]}']
        + ['{"dtype":"U8","shape":[4]}', '{"data_offsets":[0,4],"shape":[4],"dtype":"U8"}']
    },
    **{
        f"extra {extra}": one(extra=f",{extra}")
        for extra in ['"x":[{"y":null}]', '"x":1,"x":2', '"x":-1.5e3', '"x":1e999', '"x":NaN']
        + ['"x":1e-999', f'"x":{10**30}', '"dtype":"U8"', '"shape":[4]', r'"x":"\ud83d"']
    },
    **{
        f"extra nested {depth} deep": one(extra=',"x":' + "[" * depth + "]" * depth)
        for depth in [100, 125, 126, 200, 100_000]
    },
    **{
        f"dtype {dtype}": one(dtype=dtype)
        for dtype in ['"u8"', '"U8 "', '""', "4", "null", '["U8"]', r'"\u00558"', "{}"]
        + ['{"U8":null}', '{"U8":{}}', '{"U8":[]}', '{"U8":1}', '{"U8":null,"I8":null}']
    },
    "dtype C32": one(dtype='"C32"', shape="[1]"),
    "dtype C128": one(dtype='"C128"', shape="[1]", offsets="[0,16]", size=16),
    "half a byte": one(dtype='"F4"', shape="[1]", offsets="[0,1]", size=1),
    "half a byte rounded down": one(dtype='"F4"', shape="[3]", offsets="[0,1]", size=1),
    "rows of half bytes": one(dtype='"F4"', shape="[2,3]", offsets="[0,3]", size=3),
    "twelve bits": one(dtype='"F6_E2M3"', shape="[2]", offsets="[0,2]", size=2),
    "scalar": one(dtype='"F32"', shape="[]"),
    **{
        f"shape {shape}": one(shape=shape)
        for shape in ["[2,2]", "[5]", "[]", "[4.0]", "[4e0]", "[04]", "[-4]", "[-2,-2]", '["4"]']
        + ["4", "null", "[[4]]", "[true,4]", f"[{2**62 + 1},4]", f"[{2**64 + 4}]"]
    },
    **{
        f"empty {shape}": empty(shape)
        for shape in ["[0]", "[2,0]", "[-0]", f"[0,{2**64 - 1}]", f"[{2**64 - 1},0]"]
        + [f"[0,{2**40},{2**40}]", f"[{2**40},{2**40},0]", f"[{2**32},{2**32}]", f"[0,{2**64}]"]
    },
    "rank 64": one(shape=str([1] * 63 + [4])),
    **{
        f"offsets {offsets}": one(offsets=offsets)
        for offsets in ["[4,0]", "[0]", "[0,4,4]", "[0.0,4]", "[-0,4]", "[0,5]", "null", "{}"]
        + [f"[0,{2**64 - 1}]"]
    },
    "leading hole": one(offsets="[1,5]", size=5),
    "data too short": one(size=3),
    "data too long": one(size=5),
    "adjacent": second("[4,8]", 8),
    "out of order": members(f'"b":{entry(offsets="[4,8]")}', A, size=8),
    "hole": second("[5,9]", 9),
    "overlap": second("[3,7]", 7),
    "same range": second("[0,4]", 4),
    **{f"empty at {at}": second(f"[{at},{at}]", 4, shape="[0]") for at in [0, 2, 4, 5]},
}


def assert_agreement(cli, content):
    """Returns whether the file is a valid one."""
    try:
        expected = decode_tensors(content)
    except safetensors.SafetensorError:
        expected = None
    Path("in.safetensors").write_bytes(content)
    report = cli.report("save", "in.safetensors", "out/ckpt")
    if expected is None:
        assert report["exit_code"] in (DAMAGED, USAGE), content[:300]
        assert report["error"]["path"] == "in.safetensors"
        assert not Path("out").exists()
        return False
    assert report["ok"], (content[:300], report["error"]["message"])
    cli.ok("load", "out/ckpt", "out/restored")
    assert Path("out/restored/in.safetensors").read_bytes() == content
    if expected:
        cli.ok("load", "out/ckpt", "out/merged.safetensors")
        assert read_tensors("out/merged.safetensors") == expected
    shutil.rmtree("out")
    return True


@pytest.mark.parametrize("case", CASES)
def test_an_odd_header_gets_the_verdict_of_the_safetensors_package(cli, case):
    assert_agreement(cli, CASES[case])


def test_mutated_headers_get_the_verdict_of_the_safetensors_package(cli):
    generator = random.Random(7)
    other = entry(dtype='"F16"', shape="[1, 2]", offsets="[4,8]", extra=',"x":[1.5,null]')
    original = f'{{"__metadata__":{{"k":"v"}},{A}, "b":{other}}} '.encode()
    alphabet = b' \n\0",:[]{}\\-.e01248ab\xc3'
    verdicts = []
    for _ in range(500):
        header = bytearray(original)
        start = generator.randrange(len(header))
        replaced, inserted = generator.choice([(1, 0), (1, 1), (0, 1), (2, 2)])
        header[start : start + replaced] = generator.choices(alphabet, k=inserted)
        verdicts.append(assert_agreement(cli, framed(bytes(header), bytes(range(8)))))
    assert 10 < sum(verdicts) < 490  # both verdicts were put to the test


def test_all_22_dtypes_round_trip_as_matrices_scalars_and_empty_tensors(cli):
    with pytest.raises(safetensors.SafetensorError) as complaint:
        decode_tensors(one(dtype='"?"'))
    assert set(re.findall(r"`(\w+)`", str(complaint.value))) == set(BITS)
    assert len(BITS) == 22

    generator = random.Random(0)
    tensors = {}
    for dtype, bits in BITS.items():
        tensors[f"{dtype}.matrix"] = (dtype, [33, 40], generator.randbytes(33 * 5 * bits))
        tensors[f"{dtype}.empty"] = (dtype, [2, 0], b"")
        if bits >= 8:
            tensors[f"{dtype}.scalar"] = (dtype, [], generator.randbytes(bits // 8))
    write_safetensors("in.safetensors", tensors)
    for mode in ["none", "zstd"]:
        cli.ok("save", "in.safetensors", mode, "--compress", mode, "--block-size", "4K")
        cli.ok("load", mode, f"{mode}.safetensors")
        assert read_tensors(f"{mode}.safetensors") == tensors


@pytest.mark.parametrize(
    "content", [one(shape=str([1] * 64 + [4])), named("n" * 65_537)], ids=["rank", "name"]
)
def test_a_valid_file_past_a_stated_limit_is_refused_by_that_limit(cli, content):
    assert len(decode_tensors(content)) == 1
    Path("in.safetensors").write_bytes(content)
    assert "limit" in cli.fails(USAGE, "save", "in.safetensors", "out")["message"]
