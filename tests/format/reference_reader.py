"""A checkpoint reader written from docs/format.md alone. It shares no code with the library."""

import io
import itertools
import json
import math
import struct
from pathlib import Path

import xxhash
import zstandard

PAGE = 4096
SLAB = 262_144
BYTES = bytes(range(256))
BITS = {
    name: bits
    for bits, names in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32 C32",
        64: "I64 U64 F64 C64",
        128: "C128",
    }.items()
    for name in names.split()
}


class FormatError(Exception):
    """The files are not what the format document describes."""


def require(condition, what):
    if not condition:
        raise FormatError(what)


def whole_pages(size):
    return -(-size // PAGE) * PAGE


def checksum(data):
    """A checksum as a shard holds it."""
    return xxhash.xxh3_128_intdigest(data).to_bytes(16, "little")


def read_manifest(path):
    text = path.read_bytes()
    stamp = f'{{"checksum":"{xxhash.xxh3_128_hexdigest(text[47:])}",'
    require(text[:47] == stamp.encode(), "manifest checksum")
    manifest = json.loads(text.decode())
    require((manifest["format"], manifest["version"]) == ("dscheckpoint", 1), "format and version")
    require(
        set(manifest["requires"])
        <= {
            "tiered-codec",
            "sealed-files",
            "sealed-in-place",
            "small-files",
            "pruned",
            "piece-index",
        },
        f"unknown in {manifest['requires']}",
    )
    return manifest


def decode_frame(frame, size):
    data = zstandard.ZstdDecompressor().decompress(frame, size, allow_extra_data=False)
    require(len(data) == size, "frame size")
    return data


def zstd_plane(take, count):
    plane = take(int.from_bytes(take(4), "little"))
    return plane if len(plane) == count else decode_frame(plane, count)


def tier_values(take, count, tiers):
    if tiers == 0:
        return take(count)
    symbols, passed = take(3), int.from_bytes(take(2), "little")
    packed = take(-(-count // 128) * 32)
    codes = [
        packed[i // 128 * 32 + i % 32] >> 2 * (i % 128 // 32) & 3 for i in range(4 * len(packed))
    ]
    require(codes.count(0) == passed and set(codes[count:]) <= {1}, "a tier's codes")
    rest = iter(tier_values(take, passed, tiers - 1))
    return bytes(symbols[code - 1] if code else next(rest) for code in codes[:count])


def tiered_plane(take, count):
    form = take(1)[0]
    require(form <= 5, "a plane's form")
    if form == 5:
        return decode_frame(take(int.from_bytes(take(2), "little")), count)
    if form == 0:
        return take(count)
    if form == 1:
        return take(1) * count
    if form == 4:
        tiers = take(1)[0]
        require(1 <= tiers <= 8, "the count of tiers")
        return tier_values(take, count, tiers)
    lowest, part = form - 2, count // 64 * 8
    plane = bytearray(take(count - part))
    for j in range(part):
        plane.append(sum((plane[k * part + j] & 1) << k + 1 for k in range(7)) | lowest)
    plane[: 7 * part] = bytes(byte & 0xFE | lowest for byte in plane[: 7 * part])
    return plane


def decode_planes(stored, size, codec):
    source = io.BytesIO(stored)

    def take(count):
        data = source.read(count)
        require(len(data) == count, "the planes end too soon")
        return data

    width = take(1)[0]
    require(width in ((1, 2, 4) if codec == 2 else (2, 4)), "element width")
    slab_size, read_plane = (SLAB, zstd_plane) if codec == 2 else (32_768 * width, tiered_plane)
    block = bytearray()
    while count := min(size - len(block), slab_size) // width:
        slab = bytearray(count * width)
        for index in range(width):
            slab[index::width] = read_plane(take, count)
        for at in range(width - 2, len(slab), width) if width > 1 else ():
            (top,) = struct.unpack_from("<H", slab, at)
            struct.pack_into("<H", slab, at, top >> 1 | (top & 1) << 15)
        block += slab
    block += take(size - len(block))
    require(not source.read(), "bytes after the planes")
    return bytes(block)


def read_block(shard, entry):
    offset, _, stored_size, size, codec, stored_checksum, decoded_checksum = entry
    padded = shard[offset : offset + whole_pages(stored_size)]
    require(offset % PAGE == 0 and 1 <= stored_size <= size, "block entry")
    require(checksum(padded) == stored_checksum, "stored checksum")
    require(not any(padded[stored_size:]), "block padding")
    require(codec in (0, 1, 2, 3), f"unknown codec {codec}")
    block = padded[:stored_size]
    if codec == 1:
        block = decode_frame(block, size)
    if codec in (2, 3):
        block = decode_planes(block, size, codec)
    require(len(block) == size, "decoded size")
    require(checksum(block.ljust(whole_pages(size), b"\0")) == decoded_checksum, "decoded checksum")
    return block


def sealed_path(folder, part):
    if not part.get("in_place"):
        return folder / part["path"]
    require(folder.name.endswith(".dscheckpoint-seal"), "a seal's name")
    return folder.parent / (folder.name.removesuffix(".dscheckpoint-seal") or part["path"])


def shard_bytes(path, listed):
    shard = path.read_bytes()
    if (part := listed.get("sealed")) is None:
        return shard
    own = path.with_name(part["name"])
    file = (own if own.exists() else sealed_path(path.parent, part)).read_bytes()
    require(len(file) == part["file_size"], "sealed file's size")
    blocks = file[part["offset"] :][: part["size"]].ljust(whole_pages(part["size"]), b"\0")
    return shard[:PAGE] + blocks + shard[PAGE:]


def read_shard(path, listed):
    """Returns the shard's stream, and the codec of each block."""
    shard = shard_bytes(path, listed)
    require(len(shard) == listed["size"], "shard size")
    count = listed["blocks"]
    header, table = shard[:PAGE], shard[-whole_pages(64 * count + 32) :]
    require(xxhash.xxh3_128_hexdigest(table) == listed["table_checksum"], "table checksum")
    require(table[-32:] == struct.pack("<16sQ8s", checksum(header), count, b"DSCKTABL"), "footer")
    require(header[:16] == struct.pack("<8sQ", b"DSCKSHRD", 1), "shard header")
    require(not any(header[48:]) and not any(table[64 * count : -32]), "zeros")

    entries = list(struct.iter_unpack("<QQIIQ16s16s", table[: 64 * count]))
    end = PAGE
    for offset, _, stored_size, *_ in sorted(entries):
        require(offset == end, "a gap or an overlap between blocks")
        end += whole_pages(stored_size)
    require(end == len(shard) - len(table), "a gap before the table")

    stream = bytearray()
    for entry in entries:
        require(entry[1] == len(stream), "stream offset")
        stream += read_block(shard, entry)
    return bytes(stream), [entry[4] for entry in entries]


def multiply(one, other):
    """In GF(2^8)."""
    product = 0
    for _ in range(8):
        product ^= one * (other & 1)
        one, other = one << 1 ^ 0x11D * (one >> 7), other >> 1
    return product


def divide(data, divisor):
    return data.translate(bytes.maketrans(bytes(multiply(q, divisor) for q in BYTES), BYTES))


def check_parity(path, listed):
    shard, parity = shard_bytes(path, listed), path.with_suffix(".parity").read_bytes()
    size = listed["parity"]["row_size"]
    data_rows = [shard[at : at + size] for at in range(0, len(shard), size)]
    rows = b""
    for row in range(listed["parity"]["rows"]):
        total = 0
        for index, data in enumerate(data_rows):
            total ^= int.from_bytes(divide(data, (255 - row) ^ index), "little")
        rows += total.to_bytes(size, "little")
    pages, salt = shard + rows, int(listed["table_checksum"], 16)
    table = b"".join(
        (xxhash.xxh3_128_intdigest(pages[at : at + PAGE]) ^ salt).to_bytes(16, "little")[:8]
        for at in range(0, len(pages), PAGE)
    )
    table = table.ljust(whole_pages(len(table)), b"\0")
    require(parity == rows + table, "parity")
    require(xxhash.xxh3_128_hexdigest(table) == listed["parity"]["table_checksum"], "parity table")


def check_xor(folder, shards, index, row):
    covered = [shards[index - distance] for distance in shards[index]["xor_parity"]["covers"]]
    joined = b"".join(shard_bytes(Path(folder, each["name"]), each) for each in covered)
    total = 0
    for at in range(0, len(joined), len(row)):
        total ^= int.from_bytes(joined[at : at + len(row)], "little")
    require(total.to_bytes(len(row), "little") == row, "XOR parity")


class Checkpoint:
    """Reads and checks everything, into `tensors` and `files`, which map names to bytes."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.manifest = read_manifest(Path(folder, "manifest.json"))
        self.streams = []
        self.codecs = []
        for index, listed in enumerate(self.manifest["shards"]):
            require(listed["name"].startswith(self.manifest["id"]), "shard name")
            stream, codecs = read_shard(Path(folder, listed["name"]), listed)
            self.streams.append(stream)
            self.codecs += codecs
            require((3 in codecs) == listed.get("tiered", False), "the shard's tiered member")
            features = self.manifest["requires"]
            require(3 not in codecs or "tiered-codec" in features, "the tiered codec's feature")
            if part := listed.get("sealed"):
                needed = "sealed-in-place" if part.get("in_place") else "sealed-files"
                require(needed in features, "sealed files' feature")
            if "xor_parity" in listed:
                check_xor(folder, self.manifest["shards"], index, stream)
            if "parity" in listed:
                check_parity(Path(folder, listed["name"]), listed)
        if self.manifest.get("spare"):
            spare = read_manifest(Path(folder, self.manifest["id"] + ".spare"))
            require(spare == self.manifest, "spare manifest")
        self.tensors = {
            tensor["name"]: self.tensor_bytes(tensor) for tensor in self.manifest["tensors"]
        }
        self.files = {file["path"]: self.file_bytes(file) for file in self.manifest["files"]}

    def join(self, extents):
        for shard, offset, size in extents:
            require(size > 0 and offset + size <= len(self.streams[shard]), "extent")
        return b"".join(self.streams[shard][at : at + size] for shard, at, size in extents)

    def tensor_bytes(self, tensor):
        if "alias_of" in tensor:
            tensor = self.manifest["tensors"][tensor["alias_of"]]
        data = self.join(tensor["data"]) if "data" in tensor else self.assemble(tensor)
        require(8 * len(data) == math.prod(tensor["shape"]) * BITS[tensor["dtype"]], "tensor size")
        return data

    def indexed_pieces(self, tensor):
        require("piece-index" in self.manifest["requires"], "the index's feature")
        index = self.manifest["index"]
        for first_rank, first_start, shape, *repeats in index["tilings"][tensor["tiling"]]:
            cells, filled = [(first_rank, first_start)], list(shape)
            for axis, count, step in repeats:
                cells = [
                    (rank + i * step, [*at[:axis], at[axis] + i * filled[axis], *at[axis + 1 :]])
                    for i in range(count)
                    for rank, at in cells
                ]
                filled[axis] *= count
            for rank, start in cells:
                numbers = struct.pack(f"<{1 + 2 * len(shape)}Q", len(shape), *start, *shape)
                key = xxhash.xxh3_128_intdigest(numbers + tensor["name"].encode()) >> 32
                segment = index["segments"][rank]
                entries = [
                    (high << 32 | low, [segment[0] - distance, *extent])
                    for high, low, distance, *extent in struct.iter_unpack(
                        "<QIIQQ", self.join([segment])
                    )
                ]
                require(entries == sorted(entries, key=lambda each: each[0]), "a segment's order")
                data = [extent for found, extent in entries if found == key]
                yield {"start": start, "shape": shape, "data": data}

    def assemble(self, tensor):
        """Places each element of each piece. An element is a string of bits, the lowest first."""
        bits = BITS[tensor["dtype"]]
        elements = {}
        for piece in self.indexed_pieces(tensor) if "tiling" in tensor else tensor["pieces"]:
            digits = "".join(f"{byte:08b}"[::-1] for byte in self.join(piece["data"]))
            sides = zip(piece["start"], piece["shape"], strict=True)
            places = itertools.product(*(range(start, start + size) for start, size in sides))
            for place, at in zip(places, range(0, len(digits), bits), strict=True):
                require(place not in elements, "pieces overlap")
                elements[place] = digits[at : at + bits]
        places = list(itertools.product(*map(range, tensor["shape"])))
        require(sorted(elements) == places, "pieces do not cover the tensor")
        digits = "".join(elements[place] for place in places)
        return bytes(int(digits[at : at + 8][::-1], 2) for at in range(0, len(digits), 8))

    def small_file_bytes(self, file):
        require({"sealed-in-place", "small-files"} <= set(self.manifest["requires"]), "features")
        data = sealed_path(self.folder, {"in_place": True, "path": file["path"]}).read_bytes()
        require(len(data) == file["size"] <= 32_768, "small file's size")
        require(xxhash.xxh3_128_hexdigest(data) == file["checksum"], "small file's checksum")
        require(not file["data"] or self.join(file["data"]) == data, "small file's copy")
        return data

    def file_bytes(self, file):
        if "checksum" in file:
            return self.small_file_bytes(file)
        names = [self.manifest["tensors"][index]["name"] for index in file.get("tensors", [])]
        data = self.join(file["data"]) + b"".join(self.tensors[name] for name in names)
        require(len(data) == file["size"], "file size")
        return data
