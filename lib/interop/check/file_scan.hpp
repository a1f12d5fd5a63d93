// Reading all of a file from storage, as fast as it can deliver.
#pragma once

#include "aio/worker_group.hpp"
#include "interop/region.hpp"
#include "interop/sources.hpp"
#include "store/store.hpp"

namespace dscheckpoint::interop {

// A whole file, read through the page cache. It stays open as long as the region lives.
Region open_region(aio::Context& context, const aio::Path& path);

class FileScan {
public:
  struct Range {
    std::uint64_t offset;
    std::uint64_t size_bytes;
  };
  using Taker = std::function<void(std::size_t index, std::span<const std::byte> bytes)>;

  // Drops the file from the page cache, so that small reads come from storage too.
  FileScan(aio::Context& context, const aio::Path& path);

  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] bool changed() const { return direct_->has_changed(); }

  // Reads small ranges, in rising order, many at a time. Calls `take` on this thread for each that
  // could be read. Returns the faults.
  std::vector<Fault> read_scattered(const std::vector<Range>& ranges, const Taker& take);

  struct Plan {
    std::function<bool(Range)> wants = {}; // empty: everything
    std::function<void(std::uint64_t offset, std::span<const std::byte> bytes)> take = {};
    // Work for the same group, beside the reading.
    std::size_t task_count = 0;
    std::function<void(std::size_t task, aio::WorkerGroup& group)> run_task = {};
  };
  struct Outcome {
    std::vector<Fault> faults; // a failed read has its offset and bytes_expected
    bool gave_up = false;      // after too many failed reads
  };
  // Reads the file in blocks, from several threads, and goes on after a read that fails.
  Outcome read_all(const Plan& plan);
  // From front to back, on this thread, while the next piece is being read. It throws at a failure.
  void read_in_order(const std::function<void(std::span<const std::byte>)>& take);

private:
  aio::Context& context_;
  std::unique_ptr<store::Store> store_;
  std::shared_ptr<store::Object> buffered_;
  std::shared_ptr<store::Object> direct_;
  Region region_;
};

} // namespace dscheckpoint::interop
