// What the ranks of a group write to each other. Each target computes the checksums that guard it.
#include "base/text.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/notes.hpp"
#include "format/part_merge.hpp"
#include "format/plan_merge.hpp"
#include "format/segment.hpp"
#include "format/tiling.hpp"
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

// The input is parts without their manifests' stamps, each ended by a NUL. Returns their number.
std::uint32_t for_each_part(std::string_view input,
                            const std::function<void(std::uint32_t, const std::string&)>& take) {
  std::uint32_t rank = 0;
  for (; !input.empty(); ++rank) {
    const std::string_view part = input.substr(0, input.find('\0'));
    input.remove_prefix(std::min(input.size(), part.size() + 1));
    const std::size_t head = part.find('\n') + 1;
    take(rank, std::string(part.substr(0, head)) + format::stamp_manifest(part.substr(head)));
  }
  return rank;
}

std::string without_stamp(std::string part) {
  return part.erase(part.find('\n') + 1, format::manifest_stamp_bytes) + '\0';
}

void fuzz_parts(std::string_view input) {
  format::PartMerger merger;
  for_each_part(input, [&](std::uint32_t rank, const std::string& part) {
    merger.add(rank, format::decode_part(part));
  });
  const std::string encoded = format::encode_manifest(merger.finish(true).manifest);
  surely([&] { format::decode_manifest(encoded); });
}

void fuzz_plans(std::string_view input) {
  format::PlanMerger merger;
  const std::uint32_t size = for_each_part(input, [&](std::uint32_t rank, const std::string& part) {
    merger.add(rank, format::decode_plan_part(part));
  });
  Manifest plan = merger.take(true).manifest;
  format::check_plan(plan, size);
  for (const Tiling& tiling : plan.index.tilings) {
    ensure(format::cell_count(format::folded(tiling)) == format::cell_count(tiling),
           "folding keeps the cells");
  }
}

// The input is a manifest without its stamp, a NUL, and the segment of every rank.
void fuzz_index(std::string_view input) {
  constexpr std::uint64_t most_cells = 1 << 12;
  const std::size_t end = std::min(input.size(), input.find('\0'));
  const Manifest manifest = format::decode_manifest(format::stamp_manifest(input.substr(0, end)));
  std::uint64_t count = 0;
  for (const TensorInfo& tensor : manifest.tensors) {
    if (tensor.tiling) count += format::cell_count(manifest.index.tilings[*tensor.tiling]);
  }
  if (count > most_cells) return;
  const format::PiecesByRank pieces(manifest);
  std::vector<std::tuple<std::uint64_t, std::size_t, Box>> found;
  for (std::uint64_t rank = 0; rank < manifest.index.segments.size(); ++rank) {
    pieces.for_each(
        rank, [&](std::size_t tensor, const Box& cell) { found.emplace_back(rank, tensor, cell); });
  }
  ensure(found.size() == count, "each cell belongs to one rank");
  const std::string_view segment = input.substr(std::min(input.size(), end + 1));
  for (const auto& [rank, index, cell] : found) {
    const TensorInfo& tensor = manifest.tensors[index];
    std::vector<std::uint64_t> writers;
    format::for_each_cell(manifest.index.tilings[tensor.tiling.value()], cell,
                          [&](std::uint64_t writer, const Box&) { writers.push_back(writer); });
    ensure(writers == std::vector{rank}, "a cell meets only itself");
    format::find_in_segment(segment, manifest, rank, tensor, cell);
  }
}

constexpr const char* seed_id = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";

ShardInfo seed_shard(std::uint64_t number) {
  return {format::shard_name(seed_id, number), 3 * limits::page_bytes, 1, {1, 2}};
}

std::string parts_seed() {
  std::string seed;
  for (const std::uint64_t rank : {0U, 1U}) {
    seed += without_stamp(format::encode_part(
        {{.id = seed_id,
          .shards = {seed_shard(rank)},
          .tensors = {{"rows", DType::u8, {2, 3}, {{Box{{rank, 0}, {1, 3}}, {{0, 0, 3}}}}},
                      {"same", DType::u8, {2}, {{{}, {{0, 3, 2}}}}}}}}));
  }
  return seed;
}

std::string plans_seed() {
  std::string seed;
  for (const std::uint32_t rank : {0U, 1U}) {
    const Box whole{{0}, {2}};
    seed += without_stamp(format::encode_plan_part(
        {.manifest = {.tensors = {{"rows", DType::u8, {2, 4}, {}, {}, 0},
                                  {"same", DType::u8, {2}, {}, {}, 1},
                                  {"tied", DType::u8, {2}, {}, 1}},
                      .state = text(R"([1,{{"union":{{"{}":2}}}}])", rank),
                      .index = {{{{{{rank, 0}, {1, 2}}, rank, {{1, 2, 0}}}}, {}}}},
         .first_ranks = {rank, rank, rank},
         .claims = {{1, whole, 2, {3, 4}, rank, 1, {{whole, rank}}}}}));
  }
  return seed;
}

std::string index_seed() {
  const Manifest manifest{
      .id = seed_id,
      .shards = {seed_shard(0), seed_shard(1)},
      .tensors = {{"w", DType::u8, {2, 4}, {}, {}, 0}},
      .index = {{{{{{0, 0}, {1, 2}}, 0, {{0, 2, 1}, {1, 2, 0}}}}}, {{0, 8, 128}, {1, 8, 128}}}};
  TensorInfo listed{"w", DType::u8, {2, 4}};
  format::for_each_cell(manifest.index.tilings[0], {{0, 0}, {2, 4}},
                        [&](std::uint64_t, const Box& cell) {
                          listed.pieces.push_back({cell, {{0, cell.start[1], 2}}});
                        });
  return format::encode_manifest(manifest).substr(format::manifest_stamp_bytes) + '\0' +
         format::encode_segment({listed}, 0);
}

} // namespace

std::vector<FuzzTarget> group_targets() {
  const std::string note =
      format::encode_note({"session", 1, 2, {{.cause = "why", .offset = 7}}, "body"});
  return {{"note", fuzz_note, {note.substr(note.find('\n') + 1)}},
          {"parts", fuzz_parts, {parts_seed()}},
          {"plans", fuzz_plans, {plans_seed()}},
          {"index", fuzz_index, {index_seed()}}};
}

} // namespace dscheckpoint::fuzz
