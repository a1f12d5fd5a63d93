// What a save does to the folder that it is given. tests/faults fails each of its steps in turn.
#include "support/watched_os.hpp"
#include "unit/common.hpp"

#include <thread>

namespace dscheckpoint::testing {
namespace {

Model one_tensor(std::size_t size_bytes, std::uint64_t seed) {
  Model model;
  model.add_bytes("weight" + std::to_string(seed), size_bytes, seed);
  return model;
}

SaveOptions overwriting() {
  SaveOptions options = small_blocks(page);
  options.overwrite = true;
  return options;
}

// Reads a checkpoint's tensor only when the save asks for it.
struct LazyTensor : Source {
  explicit LazyTensor(const fs::path& checkpoint) : reader(checkpoint) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    reader.read_into("weight1", out, Box{{offset}, {out.size()}});
  }
  Reader reader;
};

struct UnsoundSource : Source {
  explicit UnsoundSource(bool readable) : readable(readable) {}
  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    if (!readable && offset >= 2 * page) throw Error(ErrorKind::io, "the source is unsound");
    std::fill(out.begin(), out.end(), std::byte{1});
  }
  void check_unchanged() const override {
    if (readable) throw Error(ErrorKind::io, "the source is unsound");
  }
  bool readable;
};

} // namespace

TEST_CASE("a checkpoint is replaced only on request", "[commit]") {
  const Scratch scratch;
  const Model old = one_tensor(100, 1);
  save(old.contents, scratch / "deep/new/folder");
  const Error error =
      error_of([&] { save(one_tensor(100, 2).contents, scratch / "deep/new/folder"); });
  CHECK(error.kind() == ErrorKind::exists);
  check_holds(scratch / "deep/new/folder", old);
  CHECK(names_in(scratch / "deep/new/folder") == committed_names(scratch / "deep/new/folder"));
}

TEST_CASE("four shards overwritten by one leave only the new values and files", "[commit]") {
  const Scratch scratch;
  const SaveResult before = save(one_tensor(4 * page, 1).contents, scratch.path(), overwriting());
  REQUIRE(before.shard_count == 4);
  const Model model = one_tensor(100, 2);
  const SaveResult after = save(model.contents, scratch.path(), overwriting());
  CHECK(after.shard_count == 1);
  CHECK(after.id != before.id);
  check_holds(scratch.path(), model);
  CHECK(names_in(scratch.path()) == committed_names(scratch.path()));

  std::uint64_t stored_bytes = 0;
  for (const auto& entry : fs::directory_iterator(scratch.path()))
    stored_bytes += entry.file_size();
  CHECK(after.stored_bytes == stored_bytes);
  CHECK(after.content_bytes == 100);
}

TEST_CASE("an overwrite deletes nothing that it did not write", "[commit]") {
  const Scratch scratch;
  save(one_tensor(2 * page, 1).contents, scratch.path(), overwriting());
  const Names foreign{"notes.txt", "mine.shard", "manifest.json.bak"};
  for (const std::string& name : foreign) write_file(scratch / name, name);
  save(one_tensor(100, 2).contents, scratch.path(), overwriting());
  for (const std::string& name : foreign) CHECK(read_file(scratch / name) == name);
}

TEST_CASE("a file at the destination is not destroyed", "[commit]") {
  const Scratch scratch;
  write_file(scratch / "file", "precious");
  CHECK_THROWS_AS(save(one_tensor(1, 1).contents, scratch / "file", overwriting()), Error);
  CHECK(read_file(scratch / "file") == "precious");
}

TEST_CASE("a checkpoint can be saved over the one that it is being read from",
          "[commit][concurrent]") {
  const Scratch scratch;
  const Model model = one_tensor(5 * page + 1, 1);
  const std::string& bytes = model.expected.at("weight1");
  save(model.contents, scratch.path(), overwriting());
  const auto source = std::make_shared<LazyTensor>(scratch.path());
  const std::string loaded = load_tensor(source->reader, "weight1", bytes.size());

  Contents again;
  again.tensors.push_back({"weight1", DType::u8, {bytes.size()}, {source, 0, bytes.size()}});
  save(again, scratch.path(), overwriting());
  check_holds(scratch.path(), model);
  CHECK(same(loaded, bytes));
  CHECK(error_of([&] { load_tensor(source->reader, "weight1", bytes.size()); }).kind() ==
        ErrorKind::incomplete);
}

TEST_CASE("a mount that lacks some calls still gets a safe commit", "[commit]") {
  using Refusals = std::map<Call, int>;
  const Refusals refusals = GENERATE(
      Refusals{{Call::allocate, EOPNOTSUPP}}, Refusals{{Call::resize, EOPNOTSUPP}},
      Refusals{{Call::resize, EPERM}, {Call::allocate, ENOSYS}}, Refusals{{Call::lock, ENOLCK}},
      Refusals{{Call::sync_directory, EINVAL}}, Refusals{{Call::rename_exclusive, EINVAL}},
      Refusals{{Call::rename_exclusive, EINVAL}, {Call::link, EPERM}}, Refusals{});
  const bool lacks_direct_io = refusals.empty();
  const std::string lacking = lacks_direct_io ? "direct I/O" : name_of(refusals.begin()->first);
  CAPTURE(lacking, refusals.size());
  const auto os = std::make_shared<WatchedOs>();
  for (const auto& [call, code] : refusals) os->refuse(call, code);
  os->hook = [=](const Event&) { return Fate{.refuse_direct = lacks_direct_io}; };
  const Scratch scratch;
  SaveOptions options = small_blocks(1 << 20, GENERATE(Compression::none, Compression::zstd));
  options.io.os = os;
  for (const std::uint64_t seed : {1, 2}) {
    Model model;
    model.add("weight", DType::u8, {2 << 20}, compressible_bytes(2 << 20, seed));
    options.io.block_size_bytes = 256 << 10;
    save(model.contents, scratch.path(), options);
    check_holds(scratch.path(), model);
    CHECK(names_in(scratch.path()) == committed_names(scratch.path()));
    options.overwrite = true;
  }
}

TEST_CASE("a mount without rename is refused before any data is written", "[commit]") {
  const Scratch scratch;
  const Model old = one_tensor(100, 1);
  save(old.contents, scratch.path());
  const auto os = std::make_shared<WatchedOs>();
  for (const Call call : {Call::rename, Call::rename_exclusive, Call::link}) {
    os->refuse(call, ENOSYS);
  }
  SaveOptions options = overwriting();
  options.io.os = os;
  const Error error =
      error_of([&] { save(one_tensor(4 * page, 2).contents, scratch.path(), options); });
  CHECK(error.fault().os_code == ENOSYS);
  CHECK(os->seen().bytes_queued_to_write == 0);
  check_holds(scratch.path(), old);
  CHECK(names_in(scratch.path()) == committed_names(scratch.path()));
}

TEST_CASE("nothing is staged outside the checkpoint's folder", "[commit]") {
  const Scratch scratch;
  const auto os = std::make_shared<WatchedOs>();
  SaveOptions options = overwriting();
  options.io.os = os;
  save(one_tensor(2 * page, 1).contents, scratch.path(), options);
  save(one_tensor(2 * page, 2).contents, scratch.path(), options);
  const std::vector<fs::path> created = os->seen().created;
  REQUIRE(created.size() >= 6);
  for (const fs::path& path : created) {
    CAPTURE(path);
    CHECK((path == scratch.path() || path.parent_path() == scratch.path()));
  }
}

TEST_CASE("a source that fails or changes leaves the old checkpoint", "[commit][concurrent]") {
  const Scratch scratch;
  const Model old = one_tensor(100, 1);
  save(old.contents, scratch.path());
  Contents contents;
  const auto source = std::make_shared<UnsoundSource>(GENERATE(true, false));
  contents.tensors.push_back({"unsound", DType::u8, {8 * page}, {source, 0, 8 * page}});
  CHECK(mentions(error_of([&] { save(contents, scratch.path(), overwriting()); }), "is unsound"));
  check_holds(scratch.path(), old);
  CHECK(names_in(scratch.path()) == committed_names(scratch.path()));
}

TEST_CASE("progress is reported on the caller's thread, and can cancel", "[commit][concurrent]") {
  struct Cancelled {};
  const Scratch scratch;
  const Model old = one_tensor(10 * page, 1);
  SaveOptions options = overwriting();
  std::vector<Progress> reports;
  std::set<std::thread::id> threads;
  options.io.on_progress = [&](const Progress& progress) {
    reports.push_back(progress);
    threads.insert(std::this_thread::get_id());
  };
  save(old.contents, scratch.path(), options);
  CHECK(threads == std::set{std::this_thread::get_id()});
  REQUIRE_FALSE(reports.empty());
  CHECK(reports.back().bytes_done == 10 * page);
  CHECK(reports.back().bytes_total == 10 * page);

  options.io.on_progress = [](const Progress&) { throw Cancelled{}; };
  CHECK_THROWS_AS(save(one_tensor(10 * page, 2).contents, scratch.path(), options), Cancelled);
  check_holds(scratch.path(), old);
  CHECK(names_in(scratch.path()) == committed_names(scratch.path()));
}

TEST_CASE("a save that is asked to verify reads every block back", "[commit][concurrent]") {
  const Scratch scratch;
  const Model model = one_tensor(20 * page, 1);
  SaveOptions options = small_blocks();
  CHECK(save(model.contents, scratch / "plain", options).statistics.bytes_read < 20 * page);
  options.verify = true;
  CHECK(save(model.contents, scratch / "checked", options).statistics.bytes_read >= 20 * page);
}

TEST_CASE("shards without a manifest are incomplete, and a missing path is an OS error",
          "[commit]") {
  const Scratch scratch;
  save(one_tensor(100, 1).contents, scratch.path());
  fs::remove(scratch / "manifest.json");
  CHECK(error_of([&] { const Reader reader(scratch.path()); }).kind() == ErrorKind::incomplete);
  CHECK(gravest_kind(verify(scratch.path()).faults) == ErrorKind::incomplete);
  CHECK(error_of([&] { const Reader reader(scratch / "absent"); }).kind() == ErrorKind::io);

  const Model model = one_tensor(100, 2);
  save(model.contents, scratch.path());
  check_holds(scratch.path(), model);
}

} // namespace dscheckpoint::testing
