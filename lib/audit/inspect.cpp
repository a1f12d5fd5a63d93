// inspect(), and the digest. docs/auditing.md defines it, and that definition never changes.
#include "aio/paths.hpp"
#include "audit/sweep.hpp"
#include "base/numbers.hpp"
#include "base/text.hpp"
#include "dscheckpoint/audit.hpp"
#include "format/checksum.hpp"
#include "format/state/plain_values.hpp"
#include "store/registry.hpp"

#include <algorithm>
#include <numeric>

namespace dscheckpoint {
namespace auditing {
namespace {

constexpr std::size_t digest_chunk_bytes = std::size_t{1} << 20;
constexpr std::size_t digest_digits = 32;
static_assert(digest_chunk_bytes <= max_chunk_bytes);

std::string hash_of(std::span<const std::byte> bytes) {
  return format::to_hex(format::checksum(bytes));
}

std::vector<std::string> digest_tensors(Session& session, TensorSet& set) {
  const std::size_t count = set.tensors().size();
  std::vector<SweepItem> items;
  std::vector<std::string> digests(count); // at first, the hashes of the chunks in a row
  for (std::size_t i = 0; i < count; ++i) {
    if (set.holder(i) != i) continue;
    items.push_back({Cut{i, digest_chunk_bytes}});
    digests[i].resize(divide_up(set.size_bytes(i), digest_chunk_bytes) * digest_digits);
  }
  sweep(session, "digest", {&set}, items, [&](const Chunk& chunk) {
    std::string& hashes = digests[items[chunk.item][0].tensor];
    hash_of(chunk.bytes[0]).copy(&hashes[chunk.number * digest_digits], digest_digits);
  });
  for (const SweepItem& item : items) {
    digests[item[0].tensor] = hash_of(bytes_of(digests[item[0].tensor]));
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (set.holder(i) != i) digests[i] = digests[set.holder(i)];
  }
  return digests;
}

std::string digest_whole(const std::vector<TensorInfo>& tensors,
                         const std::vector<std::string>& digests) {
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return std::string_view(tensors[i].name); });
  std::string lines;
  for (const std::size_t i : order) {
    const TensorInfo& tensor = tensors[i];
    std::string shape;
    for (const std::uint64_t length : tensor.shape) {
      shape += text("{}{}", shape.empty() ? "" : ",", length);
    }
    lines += text("{} {} [{}] {} {}\n", digests[i], to_string(tensor.dtype), shape,
                  tensor.name.size(), tensor.name);
  }
  return hash_of(bytes_of(lines));
}

} // namespace
} // namespace auditing

Inspection inspect(const std::filesystem::path& path, const InspectOptions& options) {
  auditing::Session session(options.io);
  const auto set =
      interop::open(session.context, store::locate(session.context, path), auditing::for_audit);
  return session.context.with_statistics([&] {
    Inspection result{.format = std::string(set->format())};
    if (options.digest) {
      if (set->tensors().empty()) auditing::refuse_no_tensors(path, "digest");
      result.tensor_digests = auditing::digest_tensors(session, *set);
      result.digest = auditing::digest_whole(set->tensors(), result.tensor_digests);
    }
    if (options.values) result.values = state::plain_values(set->manifest().state);
    result.manifest = set->take_manifest();
    return result;
  });
}

} // namespace dscheckpoint
