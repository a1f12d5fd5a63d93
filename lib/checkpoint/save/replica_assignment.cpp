#include "checkpoint/save/replica_assignment.hpp"

#include "aio/buffer_pool.hpp"
#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/write/manifest_builder.hpp"
#include "format/box.hpp"
#include "format/checksum.hpp"

#include <algorithm>
#include <unordered_map>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::uint64_t digest_chunk_bytes = std::uint64_t{1} << 20; // the same on every rank
constexpr std::uint64_t smallest_slice_bytes = std::uint64_t{2} << 20;

// Returns a digest of each piece: the checksum of its chunks' checksums, so that several threads
// can hash one large piece. Bytes outside host memory pass through a buffer of 1 MiB for each
// worker, which can be pinned for a GPU copy.
std::vector<Checksum> digests_of(aio::Context& context, const std::vector<const Data*>& pieces) {
  struct Chunk {
    const Data* data;
    std::uint64_t offset;
    std::size_t size_bytes;
  };
  std::vector<Chunk> chunks;
  std::uint64_t total_bytes = 0;
  for (const Data* data : pieces) {
    const std::uint64_t size = data->size_bytes();
    for (std::uint64_t at = 0; at < size; at += digest_chunk_bytes) {
      chunks.push_back({data, at, std::min(digest_chunk_bytes, size - at)});
    }
    total_bytes += size;
  }
  std::vector<Checksum> sums(chunks.size());
  aio::WorkerGroup group(context, "compare", total_bytes);
  aio::BufferPool pool;
  const auto hash = [&](std::size_t i, std::span<std::byte> /*scratch*/) {
    const auto [data, offset, size] = chunks[i];
    if (data->memory() != nullptr) {
      sums[i] = format::checksum({data->memory() + offset, size});
    } else {
      const aio::BufferPool::Loan loan(&pool, digest_chunk_bytes);
      const std::span bytes = loan.buffer.bytes().first(size);
      data->read(offset, bytes);
      sums[i] = format::checksum(bytes);
    }
    group.advance(size);
  };
  if (!chunks.empty()) group.for_each(chunks.size(), 0, hash);

  std::vector<Checksum> digests;
  std::span<const Checksum> rest(sums);
  for (const Data* data : pieces) {
    if (data->source() != nullptr) data->source()->check_unchanged();
    const std::size_t count = divide_up(data->size_bytes(), digest_chunk_bytes);
    digests.push_back(format::checksum(std::as_bytes(rest.first(count))));
    rest = rest.subspan(count);
  }
  return digests;
}

Box box_of(const TensorData& entry) { return entry.box.value_or(format::whole_box(entry.shape)); }

// Returns the part of a replicated piece that this rank writes, if any. A large piece is cut into
// slices of rows, at most one per holder. A hash of the tensor's name picks the holder of the first
// slice, which spreads small tensors over the ranks, and leaves the pieces of each a regular grid.
std::optional<TensorData> own_slice(const TensorData& entry) {
  const auto [index, holders] = entry.replica.value();
  Box box = box_of(entry);
  std::uint64_t first = format::checksum(bytes_of(entry.name)).low % holders;
  const auto rows =
      std::ranges::find_if(box.shape, [](std::uint64_t length) { return length > 1; });
  const std::uint64_t row_count =
      rows == box.shape.end() || element_bits(entry.dtype) < 8 ? 1 : *rows;
  std::uint64_t slices = std::clamp<std::uint64_t>(entry.data.size_bytes() / smallest_slice_bytes,
                                                   1, std::min<std::uint64_t>(holders, row_count));
  if (box.shape != entry.shape) { // only equal slices on consecutive holders keep that grid
    while (holders % slices != 0 || row_count % slices != 0) --slices;
    first -= first % slices;
  }
  const std::uint64_t place = (index + holders - first) % holders;
  if (place >= slices) return std::nullopt;
  if (slices == 1) return TensorData{entry.name, entry.dtype, entry.shape, entry.data, entry.box};

  const std::uint64_t row_bytes = entry.data.size_bytes() / row_count;
  const std::uint64_t begin = place * (row_count / slices) + std::min(place, row_count % slices);
  *rows = row_count / slices + (place < row_count % slices ? 1 : 0);
  box.start[static_cast<std::size_t>(rows - box.shape.begin())] += begin;
  Data data = entry.data.slice(begin * row_bytes, *rows * row_bytes);
  return TensorData{entry.name, entry.dtype, entry.shape, std::move(data), std::move(box)};
}

} // namespace

Holdings assign_replicas(aio::Context& context, Contents& contents, std::uint32_t group_size) {
  Holdings holdings;
  std::unordered_map<std::string, std::size_t> places;
  ManifestBuilder builder(contents, &holdings.tensors);
  for (TensorInfo& tensor : builder.manifest.tensors) {
    if (tensor.alias_of) break; // aliases come last
    places.emplace(tensor.name, holdings.tensors.size());
    holdings.tensors.push_back({std::move(tensor.name), tensor.dtype, std::move(tensor.shape)});
  }

  std::vector<const Data*> replicated;
  std::vector<TensorData> own;
  for (TensorData& entry : contents.tensors) {
    if (entry.data.size_bytes() == 0) continue;
    if (!entry.replica) {
      own.push_back(std::move(entry));
      continue;
    }
    if (entry.replica->holders > group_size) {
      refuse("tensor {} has {} holders in a group of {}", quote(entry.name), entry.replica->holders,
             group_size);
    }
    holdings.replicas.push_back(
        {{places.at(entry.name), box_of(entry), entry.replica->holders}, entry.replica->index});
    replicated.push_back(&entry.data);
    if (std::optional<TensorData> slice = own_slice(entry)) own.push_back(std::move(*slice));
  }
  const std::vector<Checksum> digests = digests_of(context, replicated);
  for (std::size_t i = 0; i < digests.size(); ++i) holdings.replicas[i].claim.digest = digests[i];
  contents.tensors = std::move(own);
  return holdings;
}

} // namespace dscheckpoint::checkpoint
