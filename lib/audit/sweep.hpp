// Visits tensors of any size chunk by chunk, from one set or two in step, in bounded memory.
#pragma once

#include "audit/session.hpp"

#include <array>

namespace dscheckpoint::auditing {

inline constexpr std::size_t max_chunk_bytes = std::size_t{1} << 20;
// The memory of all windows. Each filling is one pass of the read pipeline.
inline constexpr std::uint64_t usual_window_bytes = std::uint64_t{96} << 20;

struct Cut {
  std::size_t tensor = 0;                    // not an alias
  std::size_t chunk_bytes = max_chunk_bytes; // of each chunk but the last
};

// A tensor of each set, cut into the same number of chunks.
using SweepItem = std::array<Cut, 2>;

struct Chunk {
  std::size_t item;
  std::uint64_t number; // within the item
  std::array<std::span<const std::byte>, 2> bytes;
};

// Calls `visit` once for each chunk, from several threads and in any order, and then confirms the
// sets. An empty tensor has no chunk. Items in the order of storage are the fastest.
void sweep(Session& session, std::string_view phase, const std::vector<TensorSet*>& sets,
           std::span<const SweepItem> items, const std::function<void(const Chunk&)>& visit,
           std::uint64_t window_bytes = usual_window_bytes);

} // namespace dscheckpoint::auditing
