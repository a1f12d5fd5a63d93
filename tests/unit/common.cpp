#include "unit/common.hpp"

#include <algorithm>
#include <cstdlib>

namespace dscheckpoint::testing {

Data Model::keep(std::string bytes) {
  const std::string& kept = storage.emplace_back(std::move(bytes));
  return {kept.data(), kept.size()};
}

void Model::add(const std::string& name, DType dtype, const Shape& shape,
                const std::string& bytes) {
  contents.tensors.push_back({name, dtype, shape, keep(bytes)});
  expected[name] = bytes;
}

void Model::add_bytes(const std::string& name, std::size_t size, std::uint64_t seed) {
  add(name, DType::u8, {size}, random_bytes(size, seed));
}

void Model::add_pieces(const std::string& name, DType dtype, const Shape& shape,
                       std::size_t element_bytes, const std::string& whole,
                       const std::vector<Box>& boxes) {
  for (const Box& box : boxes) {
    const Data piece = keep(cut_box(whole, shape, element_bytes, box));
    contents.tensors.push_back({name, dtype, shape, piece, box});
  }
  expected[name] = whole;
}

SaveOptions small_blocks(std::uint64_t shard_size_bytes, Compression compression) {
  SaveOptions options;
  options.io.block_size_bytes = page;
  options.shard_size_bytes = shard_size_bytes;
  options.compression = compression;
  return options;
}

Error error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error;
  }
  FAIL("it succeeded");
  std::abort(); // FAIL throws
}

bool mentions(const Error& error, std::string_view words) {
  UNSCOPED_INFO(error.what());
  return std::string_view(error.what()).find(words) != std::string_view::npos;
}

bool same(std::string_view left, std::string_view right) { return left == right; }

std::span<std::byte> span_of(std::string& bytes) {
  return std::as_writable_bytes(std::span(bytes));
}

std::string load_tensor(const Reader& reader, const std::string& name, std::size_t size_bytes,
                        const std::optional<Box>& slice) {
  std::string bytes(size_bytes, '?');
  reader.read_into(name, bytes, slice);
  return bytes;
}

std::string load_file(const Reader& reader, const std::string& path, std::size_t size_bytes) {
  std::string bytes(size_bytes, '?');
  const FileRead request{path, {bytes.data(), bytes.size()}};
  reader.read({}, {&request, 1});
  return bytes;
}

void check_holds(const fs::path& checkpoint, const Model& model, const IoOptions& options) {
  for (const Fault& fault : verify(checkpoint, options).faults) FAIL(fault.describe());
  const Reader reader(checkpoint, options);
  REQUIRE(reader.manifest().tensors.size() == model.expected.size());
  std::map<std::string, std::string> loaded;
  std::vector<TensorRead> requests;
  for (const auto& [name, bytes] : model.expected) {
    std::string& target = loaded[name] = std::string(bytes.size(), '?');
    requests.push_back({name, {target.data(), target.size()}});
  }
  reader.read(requests);
  for (const auto& entry : model.expected) {
    INFO("tensor " << entry.first);
    REQUIRE(same(loaded.at(entry.first), entry.second));
  }
}

std::string cut_box(const std::string& whole, const Shape& shape, std::size_t element_bytes,
                    const Box& box) {
  std::uint64_t count = 1;
  for (const std::uint64_t size : box.shape) count *= size;
  std::string out;
  for (std::uint64_t element = 0; element < count; ++element) {
    std::uint64_t rest = element;
    std::uint64_t place = 0;
    std::uint64_t step = element_bytes;
    for (std::size_t axis = shape.size(); axis-- > 0; step *= shape[axis]) {
      place += (box.start[axis] + rest % box.shape[axis]) * step;
      rest /= box.shape[axis];
    }
    out.append(whole, place, element_bytes);
  }
  return out;
}

std::string compressible_bytes(std::size_t size, std::uint64_t seed) {
  std::string bytes = random_bytes(size, seed);
  for (char& byte : bytes) byte &= 0x11;
  return bytes;
}

Names names_in(const fs::path& directory) {
  Names names;
  for (const auto& entry : fs::directory_iterator(directory)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(".dscheckpoint-writer-")) names.insert(name);
  }
  return names;
}

Names committed_names(const fs::path& checkpoint) {
  Names names{"manifest.json"};
  const Reader reader(checkpoint);
  for (const ShardInfo& shard : reader.manifest().shards) names.insert(shard.name);
  return names;
}

std::size_t sweep_stride() {
  const char* setting = std::getenv("DSCHECKPOINT_SWEEP_STRIDE");
  return setting == nullptr ? 1 : std::max<std::size_t>(1, std::stoul(setting));
}

} // namespace dscheckpoint::testing
