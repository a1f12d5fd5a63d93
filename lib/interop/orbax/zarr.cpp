#include "interop/orbax/zarr.hpp"

#include "format/json.hpp"
#include "interop/byte_cursor.hpp"
#include "interop/orbax/ocdbt.hpp"

#include <array>

namespace dscheckpoint::interop::orbax {
namespace {

std::uint64_t cell_count(const json::Value& whole, const json::Value& cell) {
  const std::vector<json::Value> lengths = whole.elements();
  const std::vector<json::Value> steps = cell.elements();
  if (lengths.size() != steps.size()) malformed("its chunks do not have its number of dimensions");
  std::uint64_t count = 1;
  for (std::size_t axis = 0; axis < lengths.size(); ++axis) {
    const std::uint64_t own =
        divide_up(lengths[axis].whole(), std::max<std::uint64_t>(steps[axis].whole(), 1));
    check_limit("the count of an array's chunks", own, UINT32_MAX);
    check_limit("the count of an array's chunks", count *= own, UINT32_MAX);
  }
  return count;
}

// A frame is a header and blocks, each of which starts with its size.
void check_zstd_frame(const Region& chunk) {
  ByteCursor start(chunk.part(0, std::min<std::uint64_t>(chunk.size_bytes, 5)));
  if (start.number(4) != 0xFD2FB528) malformed("a chunk is no zstd frame");
  const std::uint64_t flags = start.number(1);
  const bool is_one_segment = (flags & 0x20U) != 0;
  const std::array<std::uint64_t, 4> size_bytes{is_one_segment ? 1U : 0U, 2, 4, 8};
  constexpr std::array<std::uint64_t, 4> dictionary_bytes{0, 1, 2, 4};
  std::uint64_t end =
      5 + (is_one_segment ? 0 : 1) + dictionary_bytes.at(flags % 4) + size_bytes.at(flags >> 6U);
  for (bool is_last = false; !is_last;) {
    if (!fits(end, 3, chunk.size_bytes)) malformed("a chunk is truncated");
    const std::uint64_t header = ByteCursor(chunk.part(end, 3)).number(3);
    is_last = header % 2 == 1;
    if (header < 8 && !is_last) malformed("a chunk has an empty block");
    const bool repeats_a_byte = (header >> 1U) % 4 == 1;
    end += 3 + (repeats_a_byte ? 1 : header >> 3U);
  }
  if (end + ((flags & 4U) != 0 ? 4 : 0) != chunk.size_bytes) {
    malformed("a chunk is truncated, or its blocks do not add up to it");
  }
}

} // namespace

ZarrArray parse_zarr(std::string_view description) {
  const json::Document document(description);
  const json::Value root = document.root();
  if (root.at("zarr_format").whole() == 2) {
    const json::Value compressor = root.at("compressor");
    return {cell_count(root.at("shape"), root.at("chunks")),
            compressor.type() == json::Type::object && compressor.at("id").string() == "zstd"};
  }
  const json::Value chunk_shape = root.at("chunk_grid").at("configuration").at("chunk_shape");
  ZarrArray array{cell_count(root.at("shape"), chunk_shape)};
  for (const json::Value& codec : root.at("codecs").elements()) {
    array = {array.chunk_count, codec.at("name").string() == "zstd"};
    if (codec.at("name").string() != "sharding_indexed") continue;
    const json::Value settings = codec.at("configuration");
    const auto location = settings.find("index_location");
    const std::vector<json::Value> steps = settings.at("index_codecs").elements();
    const bool has_crc = !steps.empty() && steps.back().at("name").string() == "crc32c";
    if (!has_crc || (location && location->string() != "end")) continue;
    array.index_bytes = 16 * cell_count(chunk_shape, settings.at("chunk_shape"));
  }
  return array;
}

void check_chunk(const ZarrArray& array, const Region& chunk) {
  if (array.is_zstd) return check_zstd_frame(chunk);
  if (array.index_bytes == 0) return;
  if (chunk.size_bytes < array.index_bytes + 4) malformed("a chunk is truncated");
  check_limit("the size of a chunk's index", array.index_bytes, 256 << 20);
  ByteCursor in(chunk.part(chunk.size_bytes - array.index_bytes - 4, array.index_bytes + 4));
  const std::uint32_t crc = crc32c(in.take(array.index_bytes));
  if (in.number(4) != crc) malformed("a chunk is truncated, or its index is damaged");
}

} // namespace dscheckpoint::interop::orbax
