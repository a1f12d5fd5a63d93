// What the ranks of a group write to each other. Each target computes the checksums that guard it.
#include "base/text.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/part_merge.hpp"
#include "fuzz/target.hpp"

namespace dscheckpoint::fuzz {
namespace {

void fuzz_note(std::string_view input) {
  const format::Note note = format::decode_note(format::to_hex(format::checksum(bytes_of(input))) +
                                                '\n' + std::string(input));
  surely([&] {
    const std::string encoded = format::encode_note(note);
    ensure(format::encode_note(format::decode_note(encoded)) == encoded,
           "a note survives a round trip");
  });
}

// The input is parts without their manifests' stamps, each ended by a NUL.
void fuzz_parts(std::string_view input) {
  format::PartMerger merger;
  for (std::uint32_t rank = 0; !input.empty(); ++rank) {
    const std::string_view part = input.substr(0, input.find('\0'));
    input.remove_prefix(std::min(input.size(), part.size() + 1));
    const std::size_t head = part.find('\n') + 1;
    merger.add(rank, format::decode_part(std::string(part.substr(0, head)) +
                                         format::stamp_manifest(part.substr(head))));
  }
  const std::string encoded = format::encode_manifest(merger.finish());
  surely([&] { format::decode_manifest(encoded); });
}

std::string parts_seed() {
  const std::string id(32, 'a');
  std::string seed;
  for (const std::uint64_t rank : {0U, 1U}) {
    const Manifest manifest{
        .id = id,
        .shards = {{format::shard_name(id, rank), 3 * limits::page_bytes, 1, {1, 2}}},
        .tensors = {{"rows", DType::u8, {2, 3}, {{Box{{rank, 0}, {1, 3}}, {{0, 0, 3}}}}},
                    {"same", DType::u8, {2}, {{{}, {{0, 3, 2}}}}},
                    {"tied", DType::u8, {2}, {}, 1}},
        .state = text(R"([1,{{"union":{{"{}":2}}}}])", rank)};
    std::string part = format::encode_part(manifest, {{1, {{0}, {2}}, 2, {3, 4}}}, 0);
    seed += part.erase(part.find('\n') + 1, format::manifest_stamp_bytes) + '\0';
  }
  return seed;
}

} // namespace

std::vector<FuzzTarget> group_targets() {
  const std::string note =
      format::encode_note({"session", 1, 2, {{.cause = "why", .offset = 7}}, "body"});
  return {{"note", fuzz_note, {note.substr(note.find('\n') + 1)}},
          {"parts", fuzz_parts, {parts_seed()}}};
}

} // namespace dscheckpoint::fuzz
