// Bounds on what is written and read. Input past one of them is refused as ErrorKind::usage.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dscheckpoint::limits {

inline constexpr std::size_t page_bytes = 4096;
inline constexpr std::size_t min_block_bytes = page_bytes;
inline constexpr std::size_t max_block_bytes = std::size_t{64} << 20;
inline constexpr std::size_t max_blocks_per_shard = std::size_t{1} << 20;
inline constexpr std::size_t max_shards = 1'000'000;
inline constexpr std::size_t max_manifest_bytes = std::size_t{512} << 20;
inline constexpr std::size_t max_json_values = std::size_t{64} << 20;
inline constexpr std::size_t max_json_nesting = 250;
inline constexpr std::size_t max_tensors = 2'000'000;
inline constexpr std::size_t max_pieces_per_tensor = 65'536;
inline constexpr std::size_t max_indexed_pieces_per_tensor = std::size_t{1} << 24;
inline constexpr std::size_t max_group_size = 1'000'000;
inline constexpr std::size_t max_files = 1'000'000;
inline constexpr std::size_t max_rank = 64;
inline constexpr std::size_t max_name_bytes = 65'536;
inline constexpr std::uint64_t max_total_bytes = std::uint64_t{1} << 60;
inline constexpr unsigned max_queue_depth = 4096;
inline constexpr unsigned max_threads = 256;

} // namespace dscheckpoint::limits
