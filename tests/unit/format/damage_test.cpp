// Damage to a committed checkpoint: verify must find it and say where, and no load may return it.
#include "support/watched_os.hpp"
#include "unit/common.hpp"

#include <fstream>

namespace dscheckpoint::testing {
namespace {

// Several threads would put the blocks in the file in any order.
SaveOptions blocks_in_order(std::size_t block_size_bytes, std::uint64_t shard_size_bytes,
                            Compression compression) {
  SaveOptions options = small_blocks(shard_size_bytes, compression);
  options.io.block_size_bytes = block_size_bytes;
  options.io.threads = 1;
  return options;
}

// Reads from the page cache, so that tens of thousands of checks need not wait for the disk.
IoOptions from_cache() {
  const auto os = std::make_shared<WatchedOs>();
  os->refuse(Call::advise, ENOSYS);
  return {.queue_depth = 1, .threads = 1, .direct_io = false, .os = os};
}

// A checkpoint of two shards, each with a header page, its blocks of a page, and a table page:
//   shard 0: "packed", which is two pages compressed into one, then "raw"
//   shard 1: one block that "left", "right" and the file "notes" share
class Victim {
public:
  explicit Victim(std::uint64_t seed = 1) {
    model_.add("packed", DType::bf16, {page}, compressible_bytes(2 * page, seed));
    model_.add("raw", DType::u8, {page}, random_bytes(page, seed));
    model_.add_bytes("left", 300, seed + 100);
    model_.add_bytes("right", 200, seed + 200);
    model_.contents.files.push_back({"notes", model_.keep(notes_)});
    save(model_.contents, path(), blocks_in_order(2 * page, 3 * page, Compression::zstd));
    const Reader reader(path());
    for (const ShardInfo& info : reader.manifest().shards) shards_.push_back(path() / info.name);
    REQUIRE(shards_.size() == 2);
    REQUIRE(fs::file_size(shard(0)) == 4 * page);
    REQUIRE(fs::file_size(shard(1)) == 3 * page);
    check_holds(path(), model_);
  }

  [[nodiscard]] const fs::path& path() const { return scratch_.path(); }
  [[nodiscard]] const fs::path& shard(std::size_t index) const { return shards_.at(index); }
  [[nodiscard]] const Model& model() const { return model_; }

  static Names in_shard(std::size_t index) {
    return index == 0 ? Names{"raw", "packed"} : Names{"left", "right", "notes"};
  }

  // What is lost with a page of a shard. A load has no use for the header, and needs the table.
  static Names in_page(std::size_t index, std::size_t page_number) {
    if (page_number == 0) return {};
    if (index == 0 && page_number == 1) return {"packed"};
    if (index == 0 && page_number == 2) return {"raw"};
    return in_shard(index);
  }

  // Loads everything, and returns whether that worked. Either way no byte may be wrong: each part
  // of a target is what was saved, or is untouched.
  [[nodiscard]] bool loads(const IoOptions& options = {}) const {
    std::map<std::string, std::string> loaded;
    std::vector<TensorRead> requests;
    for (const auto& [name, bytes] : model_.expected) {
      std::string& target = loaded[name] = std::string(bytes.size(), '?');
      requests.push_back({name, {target.data(), target.size()}});
    }
    std::string notes(notes_.size(), '?');
    const FileRead file{"notes", {notes.data(), notes.size()}};
    bool worked = true;
    try {
      Reader(path(), options).read(requests, {&file, 1});
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged) FAIL(error.what());
      worked = false;
    }
    const auto right = [&](const std::string& got, const std::string& saved) {
      return got == saved || (!worked && got == std::string(saved.size(), '?'));
    };
    for (const auto& entry : model_.expected) {
      if (!right(loaded[entry.first], entry.second)) FAIL("wrong bytes in " << entry.first);
    }
    if (!right(notes, notes_)) FAIL("wrong bytes in the attached file");
    return worked;
  }

  // The tensors and files that verify names. Every fault must be damage, with a file and advice.
  [[nodiscard]] Names blamed() const { return blamed_in(verify(path())); }

  static Names blamed_in(const VerifyReport& report) {
    REQUIRE_FALSE(report.ok());
    Names names;
    for (const Fault& fault : report.faults) {
      if (fault.kind != ErrorKind::damaged || fault.path.empty() || fault.advice.empty()) {
        FAIL(fault.describe());
      }
      names.insert(fault.tensors.begin(), fault.tensors.end());
      names.insert(fault.files.begin(), fault.files.end());
    }
    return names;
  }

private:
  Scratch scratch_;
  Model model_;
  std::string notes_ = "an attached file";
  std::vector<fs::path> shards_;
};

void patch(const fs::path& path, std::size_t offset, std::string_view bytes) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.seekp(static_cast<std::streamoff>(offset));
  file.write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  file.close();
}

std::string page_of(const fs::path& path, std::size_t page_number) {
  return read_file(path).substr(page_number * page, page);
}

// Calls `check` with one bit flipped in each byte of a file in turn. The bit moves with the offset.
void flip_each_byte(const fs::path& path, const std::function<void(std::size_t)>& check) {
  const std::string original = read_file(path);
  for (std::size_t offset = 0; offset < original.size(); offset += sweep_stride()) {
    CAPTURE(path.filename(), offset);
    patch(path, offset, std::string(1, static_cast<char>(original[offset] ^ (1 << offset % 8))));
    check(offset);
    patch(path, offset, original.substr(offset, 1));
  }
}

} // namespace

TEST_CASE("a flip in any byte of a shard is found, placed and never loaded", "[damage]") {
  const Victim victim;
  const std::size_t index = GENERATE(0, 1);
  const IoOptions cached = from_cache();
  flip_each_byte(victim.shard(index), [&](std::size_t offset) {
    const VerifyReport report = verify(victim.path(), cached);
    REQUIRE(Victim::blamed_in(report) == Victim::in_page(index, offset / page));
    REQUIRE(report.faults.size() == 1);
    REQUIRE(report.faults[0].path == victim.shard(index));
    REQUIRE(report.faults[0].offset == offset / page * page);
    REQUIRE(victim.loads(cached) == (offset < page));
  });
  check_holds(victim.path(), victim.model());
}

TEST_CASE("a flip of any bit of the manifest is found", "[damage]") {
  const Victim victim;
  const fs::path manifest = victim.path() / "manifest.json";
  const std::string original = read_file(manifest);
  for (std::size_t bit = 0; bit < 8 * original.size(); bit += sweep_stride()) {
    CAPTURE(bit / 8, bit % 8);
    patch(manifest, bit / 8, std::string(1, static_cast<char>(original[bit / 8] ^ (1 << bit % 8))));
    const VerifyReport report = verify(victim.path());
    REQUIRE(Victim::blamed_in(report).empty()); // their names were in the manifest
    REQUIRE(report.faults[0].path == manifest);
    REQUIRE_FALSE(victim.loads());
    patch(manifest, bit / 8, original.substr(bit / 8, 1));
  }
  check_holds(victim.path(), victim.model());
}

TEST_CASE("a manifest that is cut short or extended is damaged", "[damage]") {
  const Victim victim;
  const fs::path manifest = victim.path() / "manifest.json";
  const std::string original = read_file(manifest);
  for (const std::string& tail : {std::string("\n"), std::string(1, '\0'), original}) {
    write_file(manifest, original + tail);
    CHECK(victim.blamed().empty());
    CHECK_FALSE(victim.loads());
  }
  for (std::size_t cut = 1; cut <= original.size(); cut += sweep_stride()) {
    CAPTURE(cut);
    fs::resize_file(manifest, original.size() - cut);
    REQUIRE(victim.blamed().empty());
    REQUIRE_FALSE(victim.loads());
  }
}

TEST_CASE("a shard that is cut short, extended or deleted is found", "[damage][concurrent]") {
  const Victim victim;
  const std::size_t index = GENERATE(0, 1);
  const std::string original = read_file(victim.shard(index));
  for (std::size_t edge = 0; edge <= original.size() + page; edge += page) {
    for (const std::size_t size : {edge, edge + 1, edge + page - 1}) {
      if (size == original.size()) continue;
      CAPTURE(index, size);
      write_file(victim.shard(index), original);
      fs::resize_file(victim.shard(index), size);
      CHECK(victim.blamed() == Victim::in_shard(index));
      CHECK_FALSE(victim.loads());
    }
  }
  fs::remove(victim.shard(index));
  CHECK(victim.blamed() == Victim::in_shard(index));
  CHECK_FALSE(victim.loads());
}

TEST_CASE("swapped shards are found, even of one size", "[damage][concurrent]") {
  const Scratch scratch;
  Model model;
  model.add_bytes("first", page, 1);
  model.add_bytes("second", page, 2);
  save(model.contents, scratch.path(), small_blocks(page));
  const Reader reader(scratch.path());
  const fs::path first = scratch / reader.manifest().shards.at(0).name;
  const fs::path second = scratch / reader.manifest().shards.at(1).name;
  REQUIRE(fs::file_size(first) == fs::file_size(second));
  fs::rename(first, scratch / "held");
  fs::rename(second, first);
  fs::rename(scratch / "held", second);
  CHECK(Victim::blamed_in(verify(scratch.path())) == Names{"first", "second"});
  for (const char* name : {"first", "second"}) {
    CHECK(error_of([&] { load_tensor(reader, name, page); }).kind() == ErrorKind::damaged);
  }
}

TEST_CASE("any two pages swapped, and any page zeroed, are found", "[damage][concurrent]") {
  const Victim victim;
  const std::vector<std::pair<std::size_t, std::size_t>> places{{0, 0}, {0, 1}, {0, 2}, {0, 3},
                                                                {1, 0}, {1, 1}, {1, 2}};
  for (const auto& here : places) {
    const std::string mine = page_of(victim.shard(here.first), here.second);
    for (const auto& there : places) {
      if (there < here) continue;
      CAPTURE(here.first, here.second, there.first, there.second);
      const std::string theirs = page_of(victim.shard(there.first), there.second);
      if (here != there && mine == theirs) continue; // the shards of one save have equal headers
      patch(victim.shard(there.first), there.second * page, mine);
      patch(victim.shard(here.first), here.second * page,
            here == there ? std::string(page, '\0') : theirs);
      Names lost = Victim::in_page(here.first, here.second);
      lost.merge(Victim::in_page(there.first, there.second));
      CHECK(victim.blamed() == lost);
      CHECK(victim.loads() == lost.empty());
      patch(victim.shard(there.first), there.second * page, theirs);
      patch(victim.shard(here.first), here.second * page, mine);
    }
  }
  check_holds(victim.path(), victim.model());
}

TEST_CASE("a shard, block or manifest from another save is found", "[damage][concurrent]") {
  const Victim victim;
  const Victim other(2);
  SECTION("a shard") {
    const std::size_t index = GENERATE(0, 1);
    write_file(victim.shard(index), read_file(other.shard(index)));
    CHECK(victim.blamed() == Victim::in_shard(index));
  }
  SECTION("a block") {
    patch(victim.shard(0), page, page_of(other.shard(0), 1));
    CHECK(victim.blamed() == Names{"packed"});
  }
  SECTION("a shard behind the right header") {
    patch(victim.shard(0), page, read_file(other.shard(0)).substr(page));
    CHECK(victim.blamed() == Victim::in_shard(0));
  }
  SECTION("the manifest") {
    write_file(victim.path() / "manifest.json", read_file(other.path() / "manifest.json"));
    CHECK(victim.blamed() == Names{"raw", "packed", "left", "right", "notes"});
  }
  CHECK_FALSE(victim.loads());
}

TEST_CASE("verify lists every damaged block in order, and the rest still loads",
          "[damage][concurrent]") {
  const Scratch scratch;
  Model model;
  for (std::uint64_t i = 0; i < 40; ++i) model.add_bytes(std::to_string(i), page, i);
  model.contents.aliases.push_back({"tied", "21"});
  save(model.contents, scratch.path(), blocks_in_order(page, 20 * page, Compression::none));
  const Reader reader(scratch.path());
  const std::vector<std::size_t> damaged{0, 7, 8, 19, 21, 39};
  const auto shard_of = [&](std::size_t i) {
    return scratch / reader.manifest().shards[i / 20].name;
  };
  for (const std::size_t i : damaged) patch(shard_of(i), (1 + i % 20) * page + 99, "damage");

  const VerifyReport report = verify(scratch.path(), {.threads = 3});
  REQUIRE(report.faults.size() == damaged.size());
  for (std::size_t at = 0; at < damaged.size(); ++at) {
    const Fault& fault = report.faults[at];
    CHECK(fault.path == shard_of(damaged[at]));
    CHECK(fault.offset == (1 + damaged[at] % 20) * page);
    const Names names(fault.tensors.begin(), fault.tensors.end());
    CHECK(names == (damaged[at] == 21 ? Names{"21", "tied"} : Names{std::to_string(damaged[at])}));
  }
  CHECK(same(load_tensor(reader, "9", page), model.expected.at("9")));
  CHECK(error_of([&] { load_tensor(reader, "8", page); }).fault().tensors ==
        std::vector<std::string>{"8"});
}

} // namespace dscheckpoint::testing
