// Checkpoints whose checksums are right and whose contents are not.
#include "format/checksum.hpp"
#include "format/endian.hpp"
#include "format/manifest.hpp"
#include "unit/common.hpp"

namespace dscheckpoint::testing {
namespace {

// A real checkpoint, whose manifest or block table is edited and sealed again. Its one shard has a
// header page, one raw block of 16 bytes and a table page.
class Forgery {
public:
  Forgery() {
    const Data bytes{"abcdefgh", 8};
    save({.tensors = {{"w", DType::u8, {2, 4}, bytes}}, .files = {{"f", bytes}}}, path(),
         small_blocks());
    const Reader reader(path());
    id_ = reader.manifest().id;
    shard_ = reader.manifest().shards.at(0);
    shard_bytes_ = read_file(path() / shard_.name);
    REQUIRE(shard_bytes_.size() == 3 * page);
  }

  [[nodiscard]] fs::path path() const { return scratch_ / "checkpoint"; }
  [[nodiscard]] const Scratch& scratch() const { return scratch_; }

  [[nodiscard]] std::string shards(std::string name = {}, const std::string& sizes = {}) const {
    if (name.empty()) name = shard_.name;
    if (name.starts_with("ID")) name.replace(0, 2, id_);
    return R"([{"name":")" + name + "\"," + (sizes.empty() ? R"("size":12288,"blocks":1)" : sizes) +
           R"(,"table_checksum":")" + format::to_hex(shard_.table_checksum) + "\"}]";
  }

  // Writes a sound manifest, but for the members given as JSON text. An empty one is left out.
  void set(Metadata members) const {
    members.insert({{"format", R"("dscheckpoint")"},
                    {"version", "1"},
                    {"requires", "[]"},
                    {"id", '"' + id_ + '"'},
                    {"created", R"("2026-01-31T12:00:00Z")"},
                    {"writer", R"("test")"},
                    {"metadata", "{}"},
                    {"shards", shards()},
                    {"tensors", R"([{"name":"w","dtype":"U8","shape":[2,4],"data":[[0,0,8]]}])"},
                    {"files", "[]"},
                    {"directories", "[]"}});
    std::string rest;
    for (const auto& [key, value] : members) {
      if (!value.empty()) rest += '"' + key + "\":" + value + ',';
    }
    rest.back() = '}';
    write_file(path() / "manifest.json", format::stamp_manifest(rest));
  }

  // Overwrites four bytes of the table, and makes the manifest vouch for the result.
  void set_table_word(std::size_t offset, std::uint32_t value) {
    std::string bytes = shard_bytes_;
    const std::span table = span_of(bytes).last(page);
    format::store(&table[offset], value);
    shard_.table_checksum = format::checksum(table);
    write_file(path() / shard_.name, bytes);
    set({});
  }

  // Checks that verifying and exporting both fail with `kind`, and that nothing is written.
  Error rejected_as(ErrorKind kind) const {
    const VerifyReport report = verify(path());
    REQUIRE_FALSE(report.ok());
    INFO(report.faults[0].describe());
    CHECK(gravest_kind(report.faults) == kind);
    Error error = error_of([&] { export_files(path(), scratch_ / "out"); });
    INFO(error.what());
    CHECK(error.kind() == kind);
    CHECK(names_in(scratch_.path()) == Names{"checkpoint"});
    return error;
  }

private:
  Scratch scratch_;
  std::string id_;
  ShardInfo shard_;
  std::string shard_bytes_;
};

std::string tensor_with(const std::string& members) {
  return R"([{"name":"w","dtype":"U8",)" + members + "}]";
}

std::string file_at(const std::string& path) {
  return R"({"path":")" + path + R"(","size":8,"data":[[0,0,8]]})";
}

} // namespace

TEST_CASE("members that a reader does not know are ignored, and extents may be shared",
          "[hostile]") {
  const Forgery forgery;
  forgery.set({{"future", R"({"a":[1.5,null]})"},
               {"tensors", tensor_with(R"("shape":[7],"new":1,"data":[[0,6,2],[0,0,3],[0,6,2]])")},
               {"files", '[' + file_at("a/..b/c..d") + ']'}});
  CHECK(verify(forgery.path()).ok());
  CHECK(load_tensor(Reader(forgery.path()), "w", 7) == "ghabcgh");
  export_files(forgery.path(), forgery.scratch() / "out");
  CHECK(read_file(forgery.scratch() / "out/a/..b/c..d") == "abcdefgh");
}

TEST_CASE("what only a newer release can read is refused by name", "[hostile]") {
  const Forgery forgery;
  forgery.set({{"version", "2"}, {"tensors", "{}"}});
  CHECK(mentions(forgery.rejected_as(ErrorKind::usage), "version 2"));
  forgery.set({{"requires", R"(["time-travel"])"}});
  CHECK(mentions(forgery.rejected_as(ErrorKind::usage), "time-travel"));
  forgery.set({{"tensors", R"([{"name":"w","dtype":"F3","shape":[0],"data":[]}])"}});
  CHECK(mentions(forgery.rejected_as(ErrorKind::usage), "F3"));
}

TEST_CASE("no stored path can leave the destination", "[hostile]") {
  const Forgery forgery;
  const std::string absolute =
      "/" + (forgery.scratch() / "escaped").relative_path().generic_string();
  for (const std::string& path :
       Names{"../escaped", "a/../../escaped", "..", ".", "", "a//b", "a/", "./a", absolute,
             R"(\u002e\u002e\/escaped)", R"(..\u0000/escaped)"}) {
    CAPTURE(path);
    forgery.set({{"files", '[' + file_at(path) + ']'}});
    forgery.rejected_as(ErrorKind::damaged);
    forgery.set({{"directories", "[\"" + path + "\"]"}});
    forgery.rejected_as(ErrorKind::damaged);
  }
}

TEST_CASE("a manifest cannot make an overwrite delete somebody else's file", "[hostile]") {
  const Forgery forgery;
  const std::string name = GENERATE("../precious", "precious", "ID-0.shard/../../precious");
  forgery.set({{"shards", forgery.shards(name)}});
  forgery.rejected_as(ErrorKind::damaged);

  write_file(forgery.scratch() / "precious", "outside");
  write_file(forgery.path() / "precious", "inside");
  save({}, forgery.path(), {.overwrite = true});
  CHECK(read_file(forgery.scratch() / "precious") == "outside");
  CHECK(read_file(forgery.path() / "precious") == "inside");
}

TEST_CASE("a manifest that contradicts itself or its shards is damaged", "[hostile]") {
  const Forgery forgery;
  const std::string sound = R"({"name":"w","dtype":"U8","shape":[8],"data":[[0,0,8]]})";
  const std::string half = R"({"start":[0],"shape":[4],"data":[[0,0,4]]})";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"format", R"("other")"},
      {"id", R"("../x")"},
      {"metadata", R"({"key":1})"},
      {"tensors", ""},
      {"tensors", "[],\"tensors\":[" + sound + ']'},
      {"tensors", '[' + sound + ',' + sound + ']'},
      {"tensors", tensor_with(R"("shape":[8])")},
      {"tensors", tensor_with(R"("shape":[8],"data":[[0,0,7]])")},
      {"tensors", tensor_with(R"("shape":[8],"data":[[0,0,8],[0,0,0]])")},
      {"tensors", tensor_with(R"("shape":[8],"data":[[1,0,8]])")},
      {"tensors", tensor_with(R"("shape":[8],"data":[[0,9,8]])")},
      {"tensors", tensor_with(R"("shape":[8],"data":[[0,18446744073709551612,8]])")},
      {"tensors", tensor_with(R"("shape":[8],"data":[[0,0,18446744073709551615],[0,0,9]])")},
      {"tensors", tensor_with(R"("shape":[8],"data":[[0,8]])")},
      {"tensors", tensor_with(R"("shape":[-8],"data":[[0,0,8]])")},
      {"tensors", tensor_with(R"("shape":[8.0],"data":[[0,0,8]])")},
      {"tensors", tensor_with(R"("shape":[4294967296,4294967296],"data":[])")},
      {"tensors", tensor_with(R"("shape":[1099511627776],"data":[[0,0,1099511627776]])")},
      {"tensors", tensor_with(R"("shape":[8],"pieces":[])")},
      {"tensors", tensor_with(R"("shape":[8],"pieces":[)" + half + ']')},
      {"tensors", tensor_with(R"("shape":[8],"pieces":[)" + half + ',' + half + ']')},
      {"tensors", tensor_with(R"("shape":[8],"alias_of":0)")},
      {"tensors", tensor_with(R"("shape":[8],"alias_of":18446744073709551615)")},
      {"tensors", '[' + sound + R"(,{"name":"a","dtype":"U8","shape":[9],"alias_of":0}])"},
      {"files", '[' + file_at("a") + ',' + file_at("a") + ']'},
      {"files", '[' + file_at("a") + ',' + file_at("a/b") + ']'},
      {"files", R"([{"path":"a","size":1152921504606846976,"data":[[0,0,8]]}])"},
      {"files", R"([{"path":"a","size":8,"data":[],"tensors":[1]}])"},
      {"shards", forgery.shards({}, R"("size":12288,"blocks":0)")},
      {"shards", forgery.shards({}, R"("size":0,"blocks":1)")},
      {"shards", forgery.shards({}, R"("size":12288,"blocks":288230376151711744)")},
      {"shards", forgery.shards({}, R"("size":1099511627776,"blocks":1048576)")},
      {"state", "[1,"}};
  for (const auto& member : cases) {
    CAPTURE(member.first, member.second);
    forgery.set({member});
    forgery.rejected_as(ErrorKind::damaged);
  }
}

TEST_CASE("a manifest past a limit is refused", "[hostile]") {
  const Forgery forgery;
  std::string ones;
  for (std::size_t i = 0; i < limits::max_rank; ++i) ones += "1,";
  forgery.set({{"tensors", tensor_with("\"shape\":[" + ones + R"(8],"data":[[0,0,8]])")}});
  CHECK(mentions(forgery.rejected_as(ErrorKind::usage), "limit"));
  forgery.set({{"state", std::string(100'000, '[') + std::string(100'000, ']')}});
  CHECK(mentions(forgery.rejected_as(ErrorKind::usage), "limit"));

  fs::resize_file(forgery.path() / "manifest.json", limits::max_manifest_bytes + 1); // sparse
  CHECK(mentions(forgery.rejected_as(ErrorKind::usage), "limit"));
  CHECK(verify(forgery.path()).statistics.bytes_read == 0);
}

TEST_CASE("a block table that contradicts itself or its shard is rejected", "[hostile]") {
  Forgery forgery;
  forgery.set_table_word(0, page); // the value that it has
  REQUIRE(verify(forgery.path()).ok());
  using Edit = std::pair<std::size_t, std::uint32_t>;
  for (const Edit& edit :
       {Edit{0, 0}, Edit{0, page + 1}, Edit{0, 2 * page}, Edit{4, UINT32_MAX}, Edit{8, 1},
        Edit{16, 0}, Edit{16, 17}, Edit{16, UINT32_MAX}, Edit{20, 0}, Edit{20, 17}, Edit{24, 1},
        Edit{24, 200}, Edit{28, 1}, Edit{48, 0}, Edit{page - 16, 2}, Edit{page - 8, 0}}) {
    CAPTURE(edit.first, edit.second);
    forgery.set_table_word(edit.first, edit.second);
    forgery.rejected_as(ErrorKind::damaged);
  }
  forgery.set_table_word(20, UINT32_MAX);
  CHECK(mentions(forgery.rejected_as(ErrorKind::usage), "limit"));
}

} // namespace dscheckpoint::testing
