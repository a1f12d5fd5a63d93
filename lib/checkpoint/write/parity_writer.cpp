#include "checkpoint/write/parity_writer.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/checksum.hpp"
#include "format/galois.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

void check_parity_share(double share) {
  if (share == 0) return;
  if (share >= format::least_parity_share && share <= format::most_parity_share) {
    return format::galois::require();
  }
  refuse("parity must be 0, or from {}% to {}% of the content, not {:g}%",
         100 * format::least_parity_share, 100 * format::most_parity_share, 100 * share);
}

std::uint64_t shard_bytes_with_parity(std::uint64_t total_bytes, std::uint64_t limit,
                                      std::uint64_t block_bytes, double share) {
  // Half of the format's limit leaves room for padding, and for the extra block added below.
  const auto most = static_cast<std::uint64_t>(format::max_parity_bytes / 2.0 / share);
  const std::uint64_t count = divide_up(total_bytes, std::min(limit, most));
  if (count <= 1) return limit;
  return std::min(limit, divide_up(total_bytes, count) + std::min(block_bytes, most / 2));
}

void ParityWriter::write(store::ObjectWriter& out, ShardInfo& shard) {
  shard.parity = {shape_.rows, std::min(shape_.row_bytes, shard.size_bytes)};
  const format::ParityShape shape = format::ParityShape::of(shard);
  shape.check();
  const aio::Buffer table(shape.table_bytes());
  coder.encode_table(shard, table.bytes());
  shard.parity->table_checksum = format::checksum(table.bytes());
  for (std::uint64_t i = 0; i < shape.rows; ++i) out.append(coder.row(i).first(shape.row_bytes));
  out.append(table.bytes());
  out.finish();
}

} // namespace dscheckpoint::checkpoint
