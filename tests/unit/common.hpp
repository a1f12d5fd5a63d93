// What the unit tests share.
#pragma once

#include "support/catch.hpp"
#include "support/scratch.hpp"

#include <dscheckpoint/dscheckpoint.hpp>

#include <deque>
#include <functional>
#include <map>
#include <set>

namespace dscheckpoint::testing {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr std::size_t page = 4096;

// Contents that own their bytes, and remember what each name must load as.
struct Model {
  Model() = default;
  Model(Model&&) = default; // a copy would borrow the original's bytes

  Data keep(std::string bytes);
  void add(const std::string& name, DType dtype, const Shape& shape, const std::string& bytes);
  void add_bytes(const std::string& name, std::size_t size, std::uint64_t seed);
  // Adds `whole`, a tensor of elements `element_bytes` wide, as one piece for each box.
  void add_pieces(const std::string& name, DType dtype, const Shape& shape,
                  std::size_t element_bytes, const std::string& whole,
                  const std::vector<Box>& boxes);

  Contents contents;
  std::map<std::string, std::string> expected;
  std::deque<std::string> storage;
};

// Blocks of one page, so that a few kilobytes make several blocks and shards.
SaveOptions small_blocks(std::uint64_t shard_size_bytes = 1 << 20,
                         Compression compression = Compression::none);

// The Error that `work` throws. Fails the test if it returns.
Error error_of(const std::function<void()>& work);
bool mentions(const Error& error, std::string_view words);

// Catch2 would print both operands of a failed ==, which may be megabytes of noise.
bool same(std::string_view left, std::string_view right);
std::span<std::byte> span_of(std::string& bytes);

std::string load_tensor(const Reader& reader, const std::string& name, std::size_t size_bytes,
                        const std::optional<Box>& slice = {});
std::string load_file(const Reader& reader, const std::string& path, std::size_t size_bytes);
// Checks that the checkpoint verifies, and holds exactly the model's tensors.
void check_holds(const fs::path& checkpoint, const Model& model, const IoOptions& options = {});

// The elements of `box`, picked one at a time out of a row-major tensor.
std::string cut_box(const std::string& whole, const Shape& shape, std::size_t element_bytes,
                    const Box& box);
// Bytes that zstd can shrink, but which still differ from place to place.
std::string compressible_bytes(std::size_t size, std::uint64_t seed);

Names names_in(const fs::path& directory);         // without the mark of a run's writer
Names committed_names(const fs::path& checkpoint); // the manifest and the shards that it lists

// DSCHECKPOINT_SWEEP_STRIDE, or 1: exhaustive loops try every nth case.
std::size_t sweep_stride();

} // namespace dscheckpoint::testing
