#include "interop/orbax/ocdbt.hpp"

#include "interop/byte_cursor.hpp"

#include <zstd.h>

#include <set>

namespace dscheckpoint::interop::orbax {
namespace {

constexpr std::uint64_t most_node_bytes = 256 << 20; // also once decompressed, or spelled out
constexpr std::uint64_t most_key_bytes = 65'535;

using Numbers = std::vector<std::uint64_t>;

std::string decompressed(std::string_view packed) {
  const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> stream(ZSTD_createDCtx(),
                                                                    ZSTD_freeDCtx);
  if (!stream) throw std::bad_alloc();
  std::string plain;
  ZSTD_inBuffer in{packed.data(), packed.size(), 0};
  ZSTD_outBuffer out{};
  for (std::size_t wanted = 1; wanted != 0;) {
    if (in.pos == in.size && out.pos < out.size) malformed("a node's zstd frame is cut short");
    check_limit("the size of a node", out.pos, most_node_bytes - 1);
    if (out.pos == out.size) plain.resize(std::max<std::size_t>(2 * plain.size(), 4096));
    out = {plain.data(), plain.size(), out.pos};
    wanted = ZSTD_decompressStream(stream.get(), &out, &in);
    if (ZSTD_isError(wanted) != 0) malformed("a node does not decompress");
  }
  plain.resize(out.pos);
  return plain;
}

// The body, between a header of the magic number, size, version and compression, and a CRC.
Region unwrapped(const Region& node, std::string_view magic) {
  check_limit("the size of a node", node.size_bytes, most_node_bytes);
  const std::string bytes = node.read_text(0, node.size_bytes);
  ByteCursor in(Region::holding(bytes));
  if (in.take(4) != magic) malformed("an OCDBT node does not start with its magic number");
  if (in.number(8) != bytes.size()) malformed("an OCDBT node is truncated, or its size is damaged");
  const std::uint64_t version = in.varint();
  const std::uint64_t compression = in.varint();
  const std::string body(in.take(std::max<std::uint64_t>(in.left_bytes(), 4) - 4));
  if (in.number(4) != crc32c(std::string_view(bytes).substr(0, bytes.size() - 4))) {
    malformed("CRC mismatch in an OCDBT node");
  }
  if (version != 0 || compression > 1) refuse("this version of OCDBT is not supported");
  return Region::holding(compression == 0 ? body : decompressed(body));
}

Numbers take_column(ByteCursor& in, std::uint64_t count) {
  check_limit("the count of a node's entries", count, limits::max_tensors);
  Numbers numbers;
  while (numbers.size() < count) numbers.push_back(in.varint());
  return numbers;
}

// Sorted names, of which each shares its start with the one before it.
struct NameLengths {
  NameLengths(ByteCursor& in, std::uint64_t count)
      : shared(take_column(in, std::max<std::uint64_t>(count, 1) - 1)),
        own(take_column(in, count)) {}

  std::vector<std::string> take(ByteCursor& in) const {
    std::vector<std::string> names;
    std::uint64_t total = 0;
    for (std::size_t i = 0; i < own.size(); ++i) {
      std::string name = i == 0 ? "" : names.back().substr(0, shared[i - 1]);
      name += in.take(own[i]);
      check_limit("the length of a key", name.size(), most_key_bytes);
      check_limit("the size of a node", total += name.size(), most_node_bytes);
      names.push_back(std::move(name));
    }
    return names;
  }

  Numbers shared;
  Numbers own;
};

struct DataFile {
  std::string path;
  std::string base; // what the paths inside its nodes start with
};

class FileTable {
public:
  FileTable(ByteCursor& in, std::string outer_base) : outer_base_(std::move(outer_base)) {
    const std::uint64_t count = in.varint();
    const NameLengths lengths(in, count);
    base_lengths_ = take_column(in, count);
    paths_ = lengths.take(in);
  }

  [[nodiscard]] DataFile at(std::uint64_t index) const {
    if (index >= paths_.size()) malformed("a node names a file that it does not list");
    check_limit("the length of a path", outer_base_.size() + paths_[index].size(), most_key_bytes);
    return {outer_base_ + paths_[index],
            outer_base_ + paths_[index].substr(0, base_lengths_[index])};
  }

private:
  std::string outer_base_;
  Numbers base_lengths_;
  std::vector<std::string> paths_;
};

class TreeWalk {
public:
  TreeWalk(const OpenRange& open, const VisitKey& visit) : open_(open), visit_(visit) {}

  void run(const Region& manifest) {
    ByteCursor in(unwrapped(manifest, "\x0c\xdb\x3a\x2a"));
    in.skip(16); // the database's ID
    if (in.varint() != 0) refuse("an OCDBT database with numbered manifests is not supported");
    take_column(in, 2);               // the largest inline value and node
    in.skip(1);                       // the arity of the tree of versions
    if (in.varint() != 0) in.skip(4); // zstd's level
    const FileTable files(in, "");
    const std::uint64_t count = take_column(in, in.varint()).size(); // the versions, oldest first
    if (count == 0) return;
    in.skip(count - 1);
    const std::uint64_t height = in.number(1);
    const std::uint64_t file = take_column(in, count).back();
    const std::uint64_t offset = take_column(in, count).back();
    const std::uint64_t size_bytes = take_column(in, count).back();
    if (size_bytes != UINT64_MAX) descend(files.at(file), offset, size_bytes, height, "");
  }

private:
  void descend(const DataFile& file, std::uint64_t offset, std::uint64_t size_bytes,
               std::uint64_t height, const std::string& prefix) {
    if (!seen_.emplace(file.path, offset).second) malformed("two nodes share a child");
    check_limit("the length of a key", prefix.size(), most_key_bytes);
    const Region body = amending(
        [&] { return unwrapped(open_(file.path, offset, size_bytes), "\x0c\xdb\x20\xde"); },
        [&](Fault& fault) {
          if (fault.path.empty()) fault.cause = text("in {}: {}", quote(file.path), fault.cause);
        });
    ByteCursor in(body);
    if (in.number(1) != height) malformed("a node is not at its height in the tree");
    const FileTable files(in, file.base);
    const std::uint64_t count = in.varint();
    const NameLengths lengths(in, count);
    if (height == 0) return visit_leaf(body, in, files, lengths.take(in), prefix);
    const Numbers common = take_column(in, count);
    const std::vector<std::string> keys = lengths.take(in);
    const Numbers ids = take_column(in, count);
    const Numbers offsets = take_column(in, count);
    const Numbers sizes = take_column(in, count);
    for (std::size_t i = 0; i < count; ++i) {
      descend(files.at(ids[i]), offsets[i], sizes[i], height - 1,
              prefix + keys[i].substr(0, common[i]));
    }
  }

  void visit_leaf(const Region& body, ByteCursor& in, const FileTable& files,
                  const std::vector<std::string>& keys, const std::string& prefix) {
    const Numbers sizes = take_column(in, keys.size());
    const Numbers kinds = take_column(in, keys.size()); // 0 for a value that lies in the node
    const Numbers ids = take_column(in, keys.size() - std::ranges::count(kinds, 0));
    const Numbers offsets = take_column(in, ids.size());
    for (std::size_t i = 0, next = 0; i < keys.size(); ++i) {
      const std::uint64_t position = in.position();
      if (kinds[i] == 0) in.skip(sizes[i]);
      visit_(prefix + keys[i], [&] {
        if (kinds[i] == 0) return body.part(position, sizes[i]);
        return open_(files.at(ids[next]).path, offsets[next], sizes[i]);
      });
      next += kinds[i] == 0 ? 0 : 1;
    }
  }

  const OpenRange& open_;
  const VisitKey& visit_;
  std::set<std::pair<std::string, std::uint64_t>> seen_;
};

} // namespace

// Bit by bit, as it covers only indexes. zlib's CRC has another polynomial.
std::uint32_t crc32c(std::string_view bytes) {
  std::uint32_t crc = UINT32_MAX;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1U ^ (crc & 1U) * 0x82F63B78U;
  }
  return ~crc;
}

void walk_ocdbt(const Region& manifest, const OpenRange& open, const VisitKey& visit) {
  TreeWalk(open, visit).run(manifest);
}

} // namespace dscheckpoint::interop::orbax
