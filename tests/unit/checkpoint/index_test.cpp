// Checkpoints with a piece index, through every call that reads one.
#include "base/text.hpp"
#include "checkpoint/read/tensor_set.hpp"
#include "format/galois.hpp"
#include "format/manifest.hpp"
#include "support/watched_os.hpp"
#include "unit/ranks.hpp"

#include <dscheckpoint/audit.hpp>
#include <dscheckpoint/copy.hpp>
#include <dscheckpoint/repair.hpp>

#include <array>
#include <cstring>

namespace dscheckpoint::testing {
namespace {

constexpr std::uint32_t mesh_size = 6;

// The whole of what the ranks of a mesh of 3 by 2 save. `seed` changes only "rows".
struct MeshModel {
  explicit MeshModel(std::uint64_t seed = 1) {
    whole.add("rows", DType::u8, {5, 3000}, random_bytes(15'000, seed));
    whole.add("grid", DType::bf16, {6, 4000}, random_bytes(48'000, 2));
    whole.add("ragged", DType::u8, {3, 21}, random_bytes(63, 3));
    whole.add("nibbles", DType::f4, {6, 4}, random_bytes(12, 4));
    whole.add("halves", DType::u8, {2, 50}, random_bytes(100, 5));
    whole.add("twins", DType::u8, {2, 50}, random_bytes(100, 6));
    whole.add("same", DType::u8, {40}, random_bytes(40, 7));
    whole.add("nothing", DType::u8, {0, 3}, "");
    whole.contents.aliases = {{"tied", "grid"}};
    whole.expected["tied"] = whole.expected["grid"];
  }

  [[nodiscard]] Model part(std::uint32_t rank) const {
    Model own;
    const auto add = [&](std::size_t index, const Box& box, std::optional<Replica> replica = {}) {
      const TensorData& tensor = whole.contents.tensors[index];
      const std::string& bytes = whole.expected.at(tensor.name);
      const std::string cut =
          tensor.dtype == DType::f4
              ? bytes.substr(2 * box.start[0], 2)
              : cut_box(bytes, tensor.shape, element_bits(tensor.dtype) / 8, box);
      own.contents.tensors.push_back(
          {tensor.name, tensor.dtype, tensor.shape, own.keep(cut), box, replica});
    };
    const std::uint64_t row = rank / 2;
    const std::uint64_t column = rank % 2;
    add(0, {{rank, 0}, {rank < 5 ? 1U : 0U, 3000}});
    add(1, {{2 * row, 2000 * column}, {2, 2000}});
    add(2, {{0, 21 - (rank + 1) * (rank + 2) / 2}, {3, rank + 1}});
    add(3, {{rank, 0}, {1, 4}});
    add(4, {{column, 0}, {1, 50}}, Replica{rank / 2, 3});
    add(5, {{column, 0}, {1, 50}}, Replica{0, 1}); // each pair of ranks writes all of it
    add(6, {{0}, {40}}, Replica{rank, mesh_size});
    add(7, {{0, 0}, {0, 3}});
    own.contents.aliases = whole.contents.aliases;
    if (rank == 3) own.contents.files.push_back({"joined", own.keep("head"), {"ragged", "same"}});
    return own;
  }

  void save_to(const fs::path& path, const std::function<void(SaveOptions&)>& adjust = {}) const {
    check_all_say(on_ranks(mesh_size,
                           [&](std::uint32_t rank) {
                             SaveOptions options = as_rank(rank, mesh_size, path.string());
                             options.most_listed_pieces = 0;
                             if (adjust) adjust(options);
                             save(part(rank).contents, path, options);
                           }),
                  "success");
  }

  Model whole;
};

void flip_byte_of(const fs::path& checkpoint, const Manifest& manifest, const Extent& extent) {
  const fs::path path = checkpoint / manifest.shards[extent.shard].name;
  std::string bytes = read_file(path);
  // The blocks are raw and of one page, and the first that holds such a byte is found by its table.
  for (std::size_t at = bytes.size() - page;; at += 64) {
    std::array<std::uint64_t, 3> entry{};
    std::memcpy(entry.data(), &bytes.at(at), sizeof entry);
    if (extent.offset - entry[1] >= entry[2] >> 32U) continue;
    bytes.at(entry[0] + extent.offset - entry[1]) ^= 1;
    return write_file(path, bytes);
  }
}

Names harmed_in(const fs::path& checkpoint) {
  Names names;
  for (const Fault& fault : verify(checkpoint).faults) {
    names.insert(fault.tensors.begin(), fault.tensors.end());
    names.insert(fault.files.begin(), fault.files.end());
  }
  return names;
}

TEST_CASE("An indexed checkpoint reads as one that lists its pieces", "[index][concurrent]") {
  const Scratch scratch;
  const MeshModel model;
  const std::uint64_t shard_bytes = GENERATE(page, 1 << 20);
  model.save_to(scratch / "indexed", [&](SaveOptions& options) {
    options.shard_size_bytes = shard_bytes;
    options.verify = true;
  });
  model.save_to(scratch / "listed", [](SaveOptions& options) { options.most_listed_pieces = 99; });
  CHECK(read_file(scratch / "listed" / "manifest.json").find("index") == std::string::npos);
  copy_checkpoints(scratch / "indexed", scratch / "copied");
  for (const char* name : {"indexed", "listed", "copied"}) check_holds(scratch / name, model.whole);

  const Reader reader(scratch / "indexed");
  const auto& expected = model.whole.expected;
  CHECK(reader.tensor("grid").pieces.empty());
  CHECK(reader.outline().index.tilings.at(reader.tensor("grid").tiling.value()).size() == 1);
  CHECK(reader.tensor("same").pieces.size() == 1);
  const Reader listed(scratch / "listed");
  for (const TensorInfo& tensor : reader.manifest().tensors) {
    CHECK(tensor.pieces.size() == listed.tensor(tensor.name).pieces.size());
  }
  CHECK_NOTHROW(format::decode_manifest(format::encode_manifest(reader.manifest())));
  const Box across{{1, 1990}, {4, 30}};
  CHECK(load_tensor(reader, "tied", 240, across) ==
        cut_box(expected.at("grid"), {6, 4000}, 2, across));
  CHECK(load_file(reader, "joined", 107) == "head" + expected.at("ragged") + expected.at("same"));
  TensorStream stream = reader.stream();
  while (const auto next = stream.next()) {
    CHECK(std::ranges::equal(next->bytes, bytes_of(expected.at(next->tensor->name))));
  }

  CHECK(diff(scratch / "indexed", scratch / "listed").identical());
  CHECK(inspect(scratch / "indexed", {.digest = true}).digest ==
        inspect(scratch / "listed", {.digest = true}).digest);
  std::vector<std::uint64_t> nan_counts;
  verify_paths({scratch / "indexed", scratch / "listed"}, {.nonfinite = true},
               [&](const Verdict& verdict) {
                 nan_counts.push_back(verdict.nonfinite.value().at(0).nan_count);
               });
  CHECK((nan_counts.at(0) > 0 && nan_counts.at(0) == nan_counts.at(1)));
}

TEST_CASE("Any range of an indexed tensor's bytes can be read", "[index]") {
  const Scratch scratch;
  const MeshModel model;
  model.save_to(scratch / "c");
  aio::Context context({});
  const auto set = checkpoint::stored_tensors(
      context, store::open_stored(context, store::locate(context, scratch / "c")));
  for (std::size_t index = 0; index < 4; ++index) {
    const std::string& whole = model.whole.expected.at(set->tensors()[index].name);
    for (std::size_t begin = 0; begin < whole.size(); begin += 1 + whole.size() / 7) {
      for (const std::size_t most : {std::size_t{1}, whole.size() / 5, whole.size() / 2}) {
        std::string found(std::min(most, whole.size() - begin), '?');
        set->read(std::array{checkpoint::TensorRange{index, begin, {found.data(), found.size()}}});
        CHECK(same(found, whole.substr(begin, found.size())));
      }
    }
  }
}

TEST_CASE("A rank that loads its piece opens only its own shard", "[index]") {
  const Scratch scratch;
  MeshModel().save_to(scratch / "c");
  std::mutex mutex;
  Names opened;
  const auto os = std::make_shared<WatchedOs>();
  os->hook = [&](const Event& event) {
    const std::lock_guard lock(mutex);
    if (event.path.extension() == ".shard") opened.insert(event.path.stem().string().substr(33));
    return Fate{};
  };
  load_tensor(Reader(scratch / "c", {.os = os}), "grid", 8000, Box{{4, 0}, {2, 2000}});
  CHECK(opened == Names{"00004"});
}

TEST_CASE("Damage in an indexed checkpoint is named, and parity repairs it", "[index]") {
  const Scratch scratch;
  const fs::path path = scratch / "c";
  const MeshModel model;
  model.save_to(
      path, [](SaveOptions& options) { options.parity = format::galois::available() ? 0.1 : 0; });
  const Reader reader(path);
  const Manifest& outline = reader.outline();
  const Piece& last_of_grid = reader.manifest().tensors.at(1).pieces.back();
  const bool hits_segment = GENERATE(false, true);
  flip_byte_of(path, outline, hits_segment ? outline.index.segments[5] : last_of_grid.data[0]);

  const Names harmed = harmed_in(path);
  CHECK((harmed.contains("grid") && harmed.contains("tied")));
  CHECK(harmed.contains("ragged") == hits_segment);
  CHECK(harmed.contains("joined") == hits_segment);
  CHECK(!harmed.contains("rows")); // rank 5 has none of it
  const Error error = error_of([&] { load_tensor(Reader(path), "grid", 48'000); });
  CHECK(error.kind() == ErrorKind::damaged);
  CHECK(std::ranges::count(error.fault().tensors, "grid") == 1);
  CHECK(same(load_tensor(Reader(path), "rows", 15'000), model.whole.expected.at("rows")));
  if (!format::galois::available()) return;
  CHECK(repair(path).ok());
  check_holds(path, model.whole);
}

TEST_CASE("An indexed checkpoint reuses the shards of its base", "[index]") {
  const Scratch scratch;
  MeshModel(1).save_to(scratch / "base");
  const MeshModel changed(9);
  changed.save_to(scratch / "next", [&](SaveOptions& options) { options.base = scratch / "base"; });
  const Reader reader(scratch / "next");
  // A table's checksum covers the ID of the save that has written the shard.
  CHECK(reader.outline().shards.at(0).table_checksum ==
        Reader(scratch / "base").outline().shards.at(0).table_checksum);
  fs::remove_all(scratch / "base");
  check_holds(scratch / "next", changed.whole);
}

TEST_CASE("An index that is wrong under sound checksums gives no value", "[index]") {
  const Scratch scratch;
  const fs::path path = scratch / "c";
  MeshModel().save_to(path);
  const Manifest sound = Reader(path).outline();
  const auto grid = [&](Manifest& manifest) -> Grid& {
    return manifest.index.tilings[sound.tensors[1].tiling.value()][0];
  };
  const std::vector<std::function<void(Manifest&)>> edits{
      [&](Manifest& each) { grid(each).repeats.pop_back(); },
      [&](Manifest& each) { grid(each).repeats[0].count = UINT64_MAX / 2 + 2; },
      [&](Manifest& each) { grid(each).repeats[0].axis = 2; },
      [&](Manifest& each) { grid(each).repeats[0].rank_step = 0; },
      [&](Manifest& each) { grid(each).repeats[0].rank_step = UINT64_MAX; },
      [&](Manifest& each) { grid(each).rank = 1; },
      [&](Manifest& each) { grid(each).first.shape[0] = 0; },
      [&](Manifest& each) { each.index.tilings[1].push_back(Grid(grid(each))); },
      [](Manifest& each) { each.tensors[1].tiling = 99; },
      [](Manifest& each) { each.tensors[1].name = "other"; },
      [](Manifest& each) { each.index.segments.pop_back(); },
      [](Manifest& each) { each.index.segments[2] = {}; },
      [](Manifest& each) { each.index.segments[2].offset += 1 << 20; },
      [](Manifest& each) { each.index.segments[2].offset -= 8; },
      [](Manifest& each) { std::swap(each.index.segments[2], each.index.segments[3]); }};
  for (std::size_t index = 0; index < edits.size(); ++index) {
    CAPTURE(index);
    Manifest forged = sound;
    edits[index](forged);
    write_file(path / "manifest.json", format::encode_manifest(forged));
    CHECK(gravest_kind(verify(path).faults) == ErrorKind::damaged);
    CHECK(error_of([&] { load_tensor(Reader(path), "tied", 48'000); }).kind() ==
          ErrorKind::damaged);
  }
}

} // namespace
} // namespace dscheckpoint::testing
