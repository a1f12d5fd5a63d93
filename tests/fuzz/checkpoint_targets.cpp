// The parsers of a checkpoint's own files. Each target computes the checksums that guard its
// parser.
#include "base/numbers.hpp"
#include "base/text.hpp"
#include "format/box.hpp"
#include "format/checksum.hpp"
#include "format/codec/tiered.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/shard.hpp"
#include "fuzz/target.hpp"

#include <algorithm>
#include <cstring>

namespace dscheckpoint::fuzz {
namespace {

constexpr std::size_t page = limits::page_bytes;

void ensure_inside(const std::string& path) {
  const std::filesystem::path joined = (std::filesystem::path("/dest") / path).lexically_normal();
  ensure(joined.string() == "/dest/" + path && !path.empty(), "a path stays in the destination");
}

// Copies the pieces as a load would, counting how often each byte of the tensor is written.
void ensure_tiled(const TensorInfo& tensor) {
  const std::uint64_t size = byte_size(tensor.dtype, tensor.shape);
  if (tensor.alias_of || size > page) return;
  const Box whole = format::whole_box(tensor.shape);
  std::vector<unsigned> writes(size);
  for (const Piece& piece : tensor.pieces) {
    const Box box = piece.box.value_or(whole);
    const auto overlap = format::Overlap::between(box, whole, tensor.dtype);
    if (!overlap) continue;
    overlap->for_each(0, byte_size(tensor.dtype, box.shape),
                      [&](std::uint64_t, std::uint64_t target, std::uint64_t count) {
                        for (std::uint64_t i = 0; i < count; ++i) ++writes.at(target + i);
                      });
  }
  ensure(writes == std::vector<unsigned>(size, 1), "pieces fill each byte once");
}

void fuzz_manifest(std::string_view input) {
  const bool sealed = input.starts_with('{');
  const Manifest manifest =
      format::decode_manifest(sealed ? std::string(input) : format::stamp_manifest(input));
  surely([&] {
    for (const ShardInfo& shard : manifest.shards) ensure_inside(shard.name);
    for (const FileInfo& file : manifest.files) ensure_inside(file.path);
    for (const std::string& directory : manifest.directories) ensure_inside(directory);
    for (const TensorInfo& tensor : manifest.tensors) ensure_tiled(tensor);
    const std::string encoded = format::encode_manifest(manifest);
    ensure(format::encode_manifest(format::decode_manifest(encoded)) == encoded,
           "a manifest survives a round trip");
  });
}

std::vector<std::string> manifest_seeds() {
  const std::string id(32, 'a');
  Manifest manifest{.id = id, .shards = {{format::shard_name(id, 0), 4 * page, 2, {1, 2}}}};
  const TensorInfo plain{"w", DType::f32, {2, 3}, {{{}, {{0, 0, 20}, {0, 30, 4}}}}};
  std::vector<Manifest> manifests(5, manifest);
  manifests[0].tensors = {plain, {"tied", DType::f32, {2, 3}, {}, 0}};
  manifests[1].tensors = {{"grid",
                           DType::f4,
                           {2, 4},
                           {{Box{{0, 0}, {2, 2}}, {{0, 0, 2}}},
                            {Box{{0, 2}, {1, 2}}, {{0, 2, 1}}},
                            {Box{{1, 2}, {1, 2}}, {{0, 3, 1}}},
                            {Box{{2, 0}, {0, 4}}, {}}}}};
  manifests[2].tensors = {plain};
  manifests[2].files = {{"a/b", 26, {{0, 50, 2}}, {0}, {{"k", "v"}}}, {"a.b"}};
  manifests[2].directories = {"a/.c"};
  manifests[3] = {.id = id, .metadata = {{"k", "é"}}, .state = R"({"a":[1,-2.5,null,true]})"};
  manifests[3].run = {id, 100, 2, 0.25};
  manifests[4].in_place = true;
  manifests[4].shards = {{format::shard_name(id, 0), 3 * page, 1, {1, 2}}};
  manifests[4].files = {{"packed", 5, {{0, 0, 5}}, {}, {}, true, Checksum{3, 4}},
                        {"sub/next", 2, {{0, 5, 2}}, {}, {}, true, Checksum{5, 6}},
                        {"plain", 9, {}, {}, {}, true, Checksum{7, 8}}};
  std::vector<std::string> seeds{format::encode_manifest(manifest)};
  for (const Manifest& each : manifests) {
    seeds.push_back(format::encode_manifest(each).substr(format::manifest_stamp_bytes));
  }
  return seeds;
}

// The input is the block count (1 byte), the shard's pages (2), the trailer (32) and the entries.
void fuzz_block_table(std::string_view input) {
  ShardInfo shard{.block_count = take_number(input, 1)};
  shard.size_bytes = take_number(input, 2) * page;
  std::string bytes(format::table_bytes(shard.block_count), '\0');
  input.substr(std::min<std::size_t>(input.size(), 32)).copy(bytes.data(), bytes.size());
  input.copy(&bytes[bytes.size() - 32], 32);
  shard.table_checksum = format::checksum(bytes_of(bytes));

  const format::BlockTable table = format::decode_table(bytes_of(bytes), shard);
  ensure(table.blocks.size() == shard.block_count, "the table has the listed blocks");
  std::vector<unsigned> uses(shard.size_bytes / page);
  std::uint64_t stream_bytes = 0;
  for (const format::BlockEntry& block : table.blocks) {
    ensure(block.stream_offset == stream_bytes && block.file_offset % page == 0 &&
               block.stored_bytes > 0 && block.stored_bytes <= block.decoded_bytes &&
               block.decoded_bytes <= limits::max_block_bytes,
           "a block is in sequence, aligned and within the limits");
    stream_bytes += block.decoded_bytes;
    for (std::uint64_t at = 0; at < block.stored_bytes; at += page) {
      ++uses.at((block.file_offset + at) / page);
    }
  }
  for (std::size_t i = 0; i < uses.size(); ++i) {
    const bool holds_blocks = i > 0 && i < uses.size() - bytes.size() / page;
    ensure(uses[i] == (holds_blocks ? 1 : 0), "blocks fill the file between header and table");
  }
}

std::string block_table_seed() {
  const format::BlockTable table{{{2 * page, 0, 5000, 5000, format::Codec::raw, {1, 2}, {1, 2}},
                                  {page, 5000, 10, 9000, format::last_codec, {3, 4}, {5, 6}}}};
  std::string bytes(page, '\0');
  format::encode_table(table, std::as_writable_bytes(std::span(bytes)));
  return std::string{2, 5, 0} + bytes.substr(page - 32) + bytes.substr(0, 128);
}

// The input is the codec (1 byte), the decoded size (3; up to two slabs) and the stored bytes.
void fuzz_decoder(std::string_view input) {
  const auto codec =
      static_cast<format::Codec>(1 + take_number(input, 1) % unsigned(format::last_codec));
  const auto size = static_cast<std::uint32_t>(1 + take_number(input, 3) % (1U << 19));
  static format::Decoder decoder; // as in a load, one decoder sees good and bad blocks in turn
  std::vector<std::byte> decoded(size);
  decoder.decode(codec, bytes_of(input), decoded);

  std::vector<std::byte> stored(bytes_of(input).begin(), bytes_of(input).end());
  stored.resize(round_up(input.size()));
  decoded.resize(round_up(size));
  const format::BlockEntry block{.stored_bytes = static_cast<std::uint32_t>(input.size()),
                                 .decoded_bytes = size,
                                 .codec = codec,
                                 .stored_checksum = format::checksum(stored),
                                 .decoded_checksum = format::checksum(decoded)};
  format::BlockOpener opener;
  std::vector<std::byte> room(decoded.size());
  ensure(surely([&] { return opener.open(block, stored, room).size(); }) == size,
         "a fresh decoder gives the same bytes");

  for (const format::InstructionSet set : format::instruction_sets()) {
    ensure(format::checksum(stored, set) == block.stored_checksum, "the checksums are the same");
    if (codec != format::Codec::tiered) continue;
    std::vector<std::byte> again(size);
    surely([&] { format::TieredCodec(set).decode(bytes_of(input), again); });
    ensure(std::memcmp(again.data(), decoded.data(), size) == 0, "the decoded bytes are the same");
  }
}

std::vector<std::string> decoder_seeds() {
  std::string block(1000, '\0');
  for (std::size_t i = 0; i < block.size(); ++i) block[i] = static_cast<char>(i * i / 7 % 5);
  std::vector<std::string> seeds;
  using Effort = format::Encoder::Effort;
  const auto add = [&](DType dtype, Effort effort = Effort::small) {
    std::string stored(block.size(), '\0');
    const format::Encoded encoded =
        format::Encoder(effort)
            .encode(bytes_of(block), dtype, std::as_writable_bytes(std::span(stored)))
            .value();
    const auto codec = static_cast<char>(static_cast<int>(encoded.codec) - 1);
    std::string seed{codec};
    for (const int shift : {0, 8, 16}) seed += static_cast<char>((block.size() - 1) >> shift);
    seeds.push_back(seed + stored.substr(0, encoded.size_bytes));
  };
  for (const DType dtype : {DType::u8, DType::f8_e4m3, DType::bf16, DType::f32}) add(dtype);
  const std::string plain = block;
  block.resize(2300); // enough for a whole vector in each eighth of a plane
  for (std::size_t i = 0; i < block.size(); ++i) { // planes of each form, and several tiers
    const std::array<std::size_t, 4> bytes{7, i * i / 3, i * i / 5 % 128, 60 + i * i / 7 % 5};
    block[i] = static_cast<char>(bytes[i % 4]);
  }
  for (const DType dtype : {DType::bf16, DType::f32}) add(dtype, Effort::fast);
  block = plain;
  // A second slab, too short to compress, and then bytes left over.
  block.resize((std::size_t{256} << 10) + 11);
  for (const DType dtype : {DType::bf16, DType::f32}) add(dtype);
  return seeds;
}

// The input is a dtype (1 byte) and a block, whose size chooses the effort.
void fuzz_encoder(std::string_view input) {
  const DType dtype = all_dtypes()[take_number(input, 1) % all_dtypes().size()];
  static format::Encoder small;
  static format::Encoder fast(format::Encoder::Effort::fast);
  format::Encoder& encoder = input.size() % 3 == 0 ? small : fast;
  static format::Decoder decoder;
  if (input.empty()) return;
  std::vector<std::byte> stored(input.size());
  std::string decoded(input.size(), '?');
  surely([&] {
    const auto encoded = encoder.encode(bytes_of(input), dtype, stored);
    if (!encoded) return;
    decoder.decode(encoded->codec, std::span(stored).first(encoded->size_bytes),
                   std::as_writable_bytes(std::span(decoded)));
    ensure(decoded == input, "a block survives a round trip");
    if (encoded->codec != format::Codec::tiered) return;
    const auto width = std::to_integer<unsigned>(stored[0]);
    for (const format::InstructionSet set : format::instruction_sets()) {
      std::vector<std::byte> again(stored.size());
      ensure(format::TieredCodec(set).encode(bytes_of(input), width, again) ==
                     encoded->size_bytes &&
                 std::memcmp(again.data(), stored.data(), encoded->size_bytes) == 0,
             "the stored bytes are the same");
    }
  });
}

std::vector<std::string> encoder_seeds() {
  std::string positive{
      static_cast<char>(std::ranges::find(all_dtypes(), DType::bf16) - all_dtypes().begin())};
  for (std::size_t i = 0; i < 601; ++i) positive += {static_cast<char>(i * 37), '\x3c'};
  return {'\x0e' + std::string(301, 'a'), '\x11' + std::string(99, 'b'), positive};
}

// What this parser accepts may be deleted by an overwrite.
void fuzz_file_name(std::string_view input) {
  const auto own = format::parse_own_name(input);
  if (!own) return;
  ensure(input.starts_with(own->id) && own->id.size() == 32 &&
             own->id.find_first_not_of("0123456789abcdef") == std::string_view::npos &&
             input.find_first_of(std::string_view("/\\\0", 3)) == std::string_view::npos,
         "our own file is named by an id, in the checkpoint's own folder");
}

} // namespace

std::vector<FuzzTarget> checkpoint_targets() {
  const std::string id(32, '0');
  return {{"manifest", fuzz_manifest, manifest_seeds()},
          {"block_table", fuzz_block_table, {block_table_seed()}},
          {"decoder", fuzz_decoder, decoder_seeds()},
          {"encoder", fuzz_encoder, encoder_seeds()},
          {"file_name", fuzz_file_name, {id + "-00001.shard", id + ".pending"}}};
}

} // namespace dscheckpoint::fuzz
