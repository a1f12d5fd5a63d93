// Lets the read pipeline read files that have no block checksums, such as other programs' files.
#pragma once

#include "checkpoint/read/shard_reader.hpp"

namespace dscheckpoint::checkpoint {

class PlainFile {
public:
  virtual ~PlainFile() = default;
  [[nodiscard]] virtual const store::Place& place() const = 0;
  [[nodiscard]] virtual std::uint64_t size_bytes() const = 0;
  // Throws if the file has changed since its header was parsed.
  [[nodiscard]] virtual std::shared_ptr<store::Object> open(store::ReadHints hints) const = 0;
  // Rewords the fault of a read that has failed.
  virtual void explain(Fault& fault) const = 0;
};

// The ranges of a file that a job may need, in any order. They may overlap.
struct PlainJob {
  const PlainFile* file;
  std::vector<Extent> ranges; // only their offsets and sizes count
  ShardJob* job;
};

// Cuts each file's ranges into blocks that do not overlap, and gives its job a made-up block table,
// in which a block's stream offset is its offset in the file. The job then receives the blocks as
// it would a shard's, but unchecked. The files must be all local, or all in buckets of one driver.
void read_plain_files(aio::Context& context, std::span<PlainJob> jobs, std::uint64_t total_bytes);

} // namespace dscheckpoint::checkpoint
