// What a typed path means: URLs, the home folder, and a working directory that changes.
#include "aio/location.hpp"
#include "unit/common.hpp"

namespace dscheckpoint::testing {
namespace {

// Makes a folder the working directory for as long as it lives.
struct InFolder {
  explicit InFolder(const fs::path& folder) { fs::current_path(folder); }
  InFolder(const InFolder&) = delete;
  InFolder& operator=(const InFolder&) = delete;
  ~InFolder() { fs::current_path(before); }

  fs::path before = fs::current_path();
};

TEST_CASE("every call refuses a URL, and creates nothing", "[location]") {
  const std::string url = GENERATE("xyz://bucket/x", "s3://key:secret@bucket/x", "s3:/bucket/x",
                                   "out/gs://bucket/x", "simplecache::s3://x", "file:///x");
  const Scratch scratch;
  const InFolder here(scratch.path());
  Model model;
  model.add_bytes("weight", 100, 1);
  save(model.contents, "sound");
  const auto only_fault = [](const VerifyReport& report) { throw Error(report.faults); };
  const std::vector<std::function<void()>> calls{
      [&] { save(model.contents, url); },
      [&] { save(model.contents, "new", {.base = url}); },
      [&] { BackgroundSaver().save(model.contents, url); },
      [&] { BackgroundSaver().save(model.contents, "new", {.base = url}); },
      [&] { save(model.contents, url, {.group = std::make_shared<Group>(0, 2, "job")}); },
      [&] { save_files({"sound/manifest.json"}, url); },
      [&] { save_files({url}, "new"); },
      [&] { export_files("sound", url); },
      [&] { export_files(url, "new"); },
      [&] { static_cast<void>(salvage("sound", url)); },
      [&] { static_cast<void>(repair(url)); },
      [&] { static_cast<void>(repair("sound", {.copies = {url}})); },
      [&] { static_cast<void>(inspect(url)); },
      [&] { static_cast<void>(diff("sound", url)); },
      [&] { only_fault(verify(url)); },
      [&] { const Reader reader(url); },
      [&] { const Manager manager(url); },
      [&] { list_run(url); },
      [&] { collect_garbage(url, false); },
      [&] { static_cast<void>(aio::Engine().open(url, aio::Mode::create)); }};
  for (const auto& call : calls) {
    INFO(url << ", call " << &call - calls.data());
    const Error error = error_of(call);
    CHECK(error.kind() == ErrorKind::usage);
    CHECK(mentions(error, "is a URL"));
    CHECK_FALSE(mentions(error, "secret"));
  }
  CHECK(names_in(scratch.path()) == Names{"sound"});
}

TEST_CASE("a tilde is the home folder, unless something has that very name", "[location]") {
  const Scratch scratch;
  const InFolder here(scratch.path());
  const fs::path home = aio::locate("~");
  CHECK(fs::path(home).filename() != "~");
  CHECK(aio::locate("~/runs/a/") == home / "runs" / "a");
  CHECK(aio::locate("~nobody-has-this-name/a").parent_path().filename() == "~nobody-has-this-name");
  CHECK(aio::locate("a/~").filename() == "~");
  fs::create_directory("~");
  CHECK(fs::equivalent(aio::locate("~/a").parent_path(), scratch / "~"));
}

TEST_CASE("a relative path stays where it was when the call was made", "[location]") {
  const Scratch scratch;
  const Scratch elsewhere;
  const InFolder here(scratch.path());
  Model model;
  model.add_bytes("weight", 20'000, 1);
  SaveOptions options = small_blocks();
  options.io.on_progress = [&](const Progress&) { fs::current_path(elsewhere.path()); };
  save(model.contents, "checkpoint", options);
  check_holds(scratch / "checkpoint", model);

  fs::current_path(scratch.path());
  export_files("checkpoint", "out.safetensors", {.io = options.io});
  CHECK(names_in(scratch.path()) == Names{"checkpoint", "out.safetensors"});

  fs::current_path(scratch.path());
  const Reader reader("checkpoint");
  fs::current_path(elsewhere.path());
  CHECK(same(load_tensor(reader, "weight", 20'000), model.expected.at("weight")));
  CHECK(names_in(elsewhere.path()).empty());
}

} // namespace
} // namespace dscheckpoint::testing
