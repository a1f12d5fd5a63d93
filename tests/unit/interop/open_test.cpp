// The Reader on other programs' files, with and without a cover.
// tests/python/loading/test_covers.py tries every format, cover and name.
#include "support/foreign_files.hpp"
#include "unit/common.hpp"

namespace dscheckpoint::testing {
namespace {

void flip_bit_of(const fs::path& file, const std::string& content) {
  std::string bytes = read_file(file);
  bytes.at(bytes.find(content)) ^= 1;
  write_file(file, bytes);
}

TEST_CASE("a Reader gives the sound blocks of a sealed file, and never a damaged one", "[open]") {
  const Scratch scratch;
  const fs::path file = scratch / "model" / "deep" / "array.npy";
  const std::string array = random_bytes(20 * page + 7, 1);
  fs::create_directories(file.parent_path());
  write_file(file, npy_file(array));
  seal(scratch / "model", {small_blocks().io});
  CHECK(same(load_tensor(Reader(file), "value", array.size()), array));

  flip_bit_of(file, array.substr(15 * page, 32));
  const Reader reader(file);
  CHECK(same(load_tensor(reader, "value", page, Box{{3}, {page}}), array.substr(3, page)));
  const Error error = error_of([&] { load_tensor(reader, "value", array.size()); });
  CHECK(error.kind() == ErrorKind::damaged);
  CHECK(mentions(error, "dscheckpoint repair"));
}

TEST_CASE("a sealed archive is checked block by block, whatever the reads' offsets", "[open]") {
  const Scratch scratch;
  const fs::path file = scratch / "model.pt";
  const NamedBytes tensors{{"a", random_bytes(9 * page + 1, 1)}, {"b", random_bytes(5 * page, 2)}};
  write_file(file, torch_file(torch_pickle(tensors), tensors));
  seal(file, {small_blocks().io});
  for (const std::size_t block_bytes : {page, 3 * page, 256 * page}) {
    const Reader reader(file, {.block_size_bytes = block_bytes});
    for (const auto& [name, bytes] : tensors) {
      CHECK(same(load_tensor(reader, name, bytes.size()), bytes));
    }
  }
}

TEST_CASE("a CRC is judged before a target that is in use gets a byte", "[open]") {
  const Scratch scratch;
  const fs::path file = scratch / "model.pt";
  const NamedBytes tensors{{"a", random_bytes(page, 1)}};
  write_file(file, torch_file(torch_pickle(tensors), tensors));
  flip_bit_of(file, tensors.at("a"));
  const Reader reader(file);
  std::string target(page, '?');
  CHECK(error_of([&] { reader.read_into("a", target); }).kind() == ErrorKind::damaged);
  CHECK(same(target, std::string(page, '?')));
  const TensorRead request{"a", {target.data(), target.size()}};
  CHECK(error_of([&] { reader.read_fresh({&request, 1}); }).kind() == ErrorKind::damaged);
}

} // namespace
} // namespace dscheckpoint::testing
