// Files without block checksums as inputs of the read pipeline, such as other programs' files.
#pragma once

#include "checkpoint/read/shard_reader.hpp"

namespace dscheckpoint::checkpoint {

class PlainFile {
public:
  virtual ~PlainFile() = default;
  [[nodiscard]] virtual const store::Place& place() const = 0;
  [[nodiscard]] virtual std::uint64_t size_bytes() const = 0;
  // Throws unless the file is still the one whose layout the caller knows.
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

// Cuts the ranges into blocks, whose stream offsets are those of the file, and treats each file as
// a shard with such a table. No byte is in two blocks. The files must lie in one kind of store.
void read_plain_files(aio::Context& context, std::span<PlainJob> jobs, std::uint64_t total_bytes);

} // namespace dscheckpoint::checkpoint
