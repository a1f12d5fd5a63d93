// Files that lie in a checkpoint's folder as they are, and are checked with it.
#include "format/galois.hpp"
#include "format/manifest.hpp"
#include "unit/common.hpp"

#include <future>

namespace dscheckpoint::testing {
namespace {

// Beside a tensor in a shard: a file of two tensors that end within pages, a small one in a folder,
// and an empty one.
struct SealedModel : Model {
  explicit SealedModel(std::uint64_t seed = 1) {
    add_bytes("first", 3 * page + 5, seed);
    add_bytes("second", 40 * page, seed + 1);
    add_bytes("loose", 2 * page, seed + 2);
    seal("weights.bin", "header", {"second", "first"});
    seal("notes/config.json", "{\"seed\":" + std::to_string(seed) + "}");
    seal("empty", "");
  }

  void seal(const std::string& path, const std::string& start,
            const std::vector<std::string>& tensors = {}) {
    contents.files.push_back(
        {.path = path, .data = keep(start), .tensors = tensors, .sealed = true});
    files[path] = start;
    for (const std::string& name : tensors) files[path] += expected[name];
  }

  void check_at(const fs::path& checkpoint) const {
    check_holds(checkpoint, *this);
    CHECK(verify(checkpoint).statistics.warnings.empty());
    for (const auto& [path, bytes] : files) {
      CHECK(same(read_file(checkpoint / path), bytes));
      CHECK(same(load_file(Reader(checkpoint), path, bytes.size()), bytes));
    }
  }

  std::map<std::string, std::string> files;
};

void flip(const fs::path& path, std::size_t offset) {
  std::string bytes = read_file(path);
  bytes.at(offset) ^= 1;
  write_file(path, bytes);
}

fs::path shard_of(const fs::path& checkpoint, std::size_t index) {
  return checkpoint / Reader(checkpoint).manifest().shards.at(index).name;
}

TEST_CASE("sealed files are ordinary files, and hold their tensors once", "[sealed]") {
  const Scratch scratch;
  const SealedModel model;
  SaveOptions options = small_blocks(4 * page, Compression::zstd);
  options.io.threads = GENERATE(1U, 4U);
  options.io.block_size_bytes = page * GENERATE(1U, 8U, 256U);
  options.verify = true;
  const SaveResult result = save(model.contents, scratch.path(), options);
  model.check_at(scratch.path());
  CHECK(result.statistics.fallbacks == save({}, scratch / "other", options).statistics.fallbacks);
  fs::remove_all(scratch / "other");
  std::uint64_t stored_bytes = 0;
  for (const auto& entry : fs::recursive_directory_iterator(scratch.path())) {
    if (entry.is_regular_file()) stored_bytes += entry.file_size();
  }
  CHECK(result.stored_bytes == stored_bytes);
  CHECK(stored_bytes < result.content_bytes + 12 * page);
  CHECK(same(load_tensor(Reader(scratch.path()), "first", 9, Box{{page}, {9}}),
             model.expected.at("first").substr(page, 9)));
}

TEST_CASE("damage to a sealed file names the file, the place and the tensors", "[sealed]") {
  const Scratch scratch;
  const SealedModel model;
  save(model.contents, scratch.path(), small_blocks());
  const fs::path file = scratch / "weights.bin";
  SECTION("a flipped bit") {
    const auto [offset, tensor] =
        GENERATE(std::pair(5 * page, "second"), std::pair(43 * page + 10, "first"));
    flip(file, offset);
    const std::vector<Fault> faults = verify(scratch.path()).faults;
    REQUIRE(faults.size() == 1);
    CHECK(fs::equivalent(faults[0].path, file));
    CHECK(faults[0].offset == offset / page * page);
    CHECK(faults[0].tensors == std::vector<std::string>{tensor});
    CHECK(faults[0].files == std::vector<std::string>{"weights.bin"});
    CHECK(error_of([&, name = tensor] {
            load_tensor(Reader(scratch.path()), name, model.expected.at(name).size());
          }).kind() == ErrorKind::damaged);
    CHECK(same(load_tensor(Reader(scratch.path()), "loose", 2 * page), model.expected.at("loose")));
  }
  SECTION("another size") {
    const std::string path = GENERATE("weights.bin", "notes/config.json", "empty");
    GENERATE(false, true) ? write_file(scratch / path, model.files.at(path) + '\0')
                          : static_cast<void>(fs::remove(scratch / path));
    const std::vector<Fault> faults = verify(scratch.path()).faults;
    REQUIRE(faults.size() == 1);
    CHECK(faults[0].kind == ErrorKind::damaged);
    CHECK(faults[0].files == std::vector{path});
  }
}

TEST_CASE("parity or a copy mends a sealed file, also one of several shards", "[sealed][repair]") {
  const Scratch scratch;
  const SealedModel model;
  const bool from_copy = GENERATE(false, true);
  if (!from_copy && !format::galois::available()) return;
  SaveOptions options = small_blocks(16 * page);
  options.io.threads = 4;
  options.parity = from_copy ? 0 : 0.25;
  const fs::path checkpoint = scratch / "a";
  save(model.contents, checkpoint, options);
  fs::copy(checkpoint, scratch / "copy", fs::copy_options::recursive);
  const Names names = names_in(checkpoint);
  flip(checkpoint / "weights.bin", 20 * page);
  flip(checkpoint / "weights.bin", 43 * page + 10);
  flip(shard_of(checkpoint, 0), page + 1);
  fs::remove_all(checkpoint / "notes");
  const std::string flipped = read_file(checkpoint / "weights.bin");
  CHECK(verify(checkpoint).repairable == !from_copy);

  RepairOptions how;
  if (from_copy) how.copies = {scratch / "copy"};
  const RepairReport report = repair(checkpoint, how);
  CHECK(report.ok());
  CHECK(report.repaired == std::vector<std::string>{"weights.bin", "notes/config.json"});
  model.check_at(checkpoint);
  REQUIRE(report.kept.size() == 1);
  CHECK(read_file(report.kept[0].path) == flipped);
  fs::remove(report.kept[0].path);
  CHECK(names_in(checkpoint) == names);
}

TEST_CASE("a sealed file that is beyond repair stays as it is", "[sealed][repair]") {
  const Scratch scratch;
  save(SealedModel().contents, scratch.path(), small_blocks());
  flip(scratch / "weights.bin", 0);
  const Names names = names_in(scratch.path());
  const std::string damaged = read_file(scratch / "weights.bin");
  CHECK_FALSE(repair(scratch.path()).ok());
  CHECK(names_in(scratch.path()) == names);
  CHECK(same(read_file(scratch / "weights.bin"), damaged));
}

TEST_CASE("a sealed file that a kill left under its own name is read, and repair names it",
          "[sealed]") {
  const Scratch scratch;
  const SealedModel model;
  save(model.contents, scratch.path(), small_blocks());
  fs::rename(scratch / "weights.bin",
             scratch / Reader(scratch.path()).manifest().shards[0].sealed.value().name);
  check_holds(scratch.path(), model);
  CHECK(verify(scratch.path()).statistics.warnings.size() == 1);
  CHECK(repair(scratch.path()).ok());
  model.check_at(scratch.path());
}

TEST_CASE("an overwrite replaces sealed files, and a rotation takes only them along", "[sealed]") {
  const Scratch scratch;
  Manager run(scratch.path(), {.retention = {.keep_last = 1}, .incremental = true});
  run.save(1, SealedModel().contents);
  const Reader early(run.path_of(1));
  write_file(run.path_of(1) / "notes" / "mine.txt", "the user's");
  SealedModel second(2);
  second.contents.files.pop_back();
  second.files.erase("empty");
  run.save(1, second.contents);
  second.check_at(run.path_of(1));
  CHECK_FALSE(fs::exists(run.path_of(1) / "empty"));
  CHECK(error_of([&] { load_tensor(early, "second", 40 * page); }).kind() == ErrorKind::incomplete);

  run.save(2, second.contents);
  second.check_at(run.path_of(2));
  CHECK(names_in(run.path_of(1)) == Names{"notes"});
  CHECK(names_in(run.path_of(1) / "notes") == Names{"mine.txt"});
  run.save(3, {});
  CHECK_FALSE(fs::exists(run.path_of(2)));
}

TEST_CASE("a step that lacks a sealed file is listed as damaged", "[sealed]") {
  const Scratch scratch;
  Manager run(scratch.path());
  run.save(1, SealedModel().contents);
  CHECK(list_run(scratch.path()).at(0).status == StepStatus::complete);
  fs::remove(run.path_of(1) / "weights.bin");
  CHECK(list_run(scratch.path()).at(0).status == StepStatus::damaged);
}

TEST_CASE("a save seals nothing over what is somebody else's", "[sealed]") {
  const Scratch scratch;
  const SealedModel model;
  const std::string name = GENERATE("weights.bin", "notes");
  write_file(scratch / name, "the user's");
  CHECK(error_of([&] { save(model.contents, scratch.path()); }).kind() == ErrorKind::exists);
  CHECK(names_in(scratch.path()) == Names{name});
  CHECK(read_file(scratch / name) == "the user's");
}

TEST_CASE("sealed files that cannot be are refused", "[sealed]") {
  const Scratch scratch;
  SealedModel model;
  const auto refuses = [&](std::string_view words) {
    CHECK(mentions(error_of([&] { save(model.contents, scratch / "a"); }), words));
    CHECK_FALSE(fs::exists(scratch / "a"));
  };
  SECTION("a name of the checkpoint's own") {
    model.seal(
        GENERATE("Manifest.json", "manifest.json/a", "0123456789abcdef0123456789abcdef.dead"), "");
    refuses("needs that name");
  }
  SECTION("a tensor in two of them") {
    model.seal("again", "", {"first"});
    refuses("in a sealed file already");
  }
}

TEST_CASE("a manifest whose sealed parts do not fit together is damaged", "[sealed]") {
  const Scratch scratch;
  save(SealedModel().contents, scratch.path(), small_blocks());
  const std::vector<std::function<void(Manifest&)>> changes{
      [](Manifest& manifest) { manifest.shards[0].sealed.value().path = "../outside"; },
      [](Manifest& manifest) { manifest.shards[0].sealed.value().name = "../outside"; },
      [](Manifest& manifest) { manifest.shards[0].sealed.value().offset = page; },
      [](Manifest& manifest) { manifest.shards[0].sealed.value().size_bytes = UINT64_MAX; },
      [](Manifest& manifest) { ++manifest.shards[0].sealed.value().file_bytes; },
      [](Manifest& manifest) { manifest.shards[0].sealed.reset(); },
      [](Manifest& manifest) { manifest.files[0].sealed = false; }};
  for (const auto& change : changes) {
    Manifest manifest = Reader(scratch.path()).manifest();
    change(manifest);
    CHECK(error_of([&] { format::decode_manifest(format::encode_manifest(manifest)); }).kind() ==
          ErrorKind::damaged);
  }
}

TEST_CASE("racing saves leave the sealed files of the one that won", "[sealed][concurrent]") {
  const Scratch scratch;
  const std::array<SealedModel, 2> models{SealedModel(1), SealedModel(7)};
  save(models[0].contents, scratch.path());
  const auto race = [&](const SealedModel& model) {
    try {
      save(model.contents, scratch.path(), {.overwrite = true});
    } catch (const Error& error) {
      return error.kind() == ErrorKind::exists;
    }
    return true;
  };
  for (std::size_t round = 0; round < 60; round += sweep_stride()) {
    auto other = std::async(std::launch::async, race, std::cref(models[1]));
    CHECK(race(models[0]));
    CHECK(other.get());
    const bool first_won =
        read_file(scratch / "notes/config.json") == models[0].files.at("notes/config.json");
    models[first_won ? 0 : 1].check_at(scratch.path());
  }
}

} // namespace
} // namespace dscheckpoint::testing
