#include "interop/check/file_scan.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "store/registry.hpp"

#include <algorithm>
#include <future>

namespace dscheckpoint::interop {
namespace {

// A dead disk fails every read, and may take seconds over each.
constexpr std::size_t most_failed_reads = 100;

class OpenedFile final : public Source {
public:
  explicit OpenedFile(std::shared_ptr<store::Object> file) : file_(std::move(file)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    file_->read(offset, out);
  }

private:
  std::shared_ptr<store::Object> file_;
};

Region region_of(const std::shared_ptr<store::Object>& file) {
  return {std::make_shared<OpenedFile>(file), 0, file->status().size_bytes};
}

} // namespace

Region open_region(aio::Context& context, const aio::Path& path) {
  return region_of(open_source(context, path));
}

FileScan::FileScan(aio::Context& context, const aio::Path& path)
    : context_(context), store_(store::open(context, store::Place(path).parent_path())),
      buffered_(open_source(context, path, {.from_storage = true})),
      direct_(open_source(context, path, {.bulk = true, .from_storage = true})),
      region_(region_of(buffered_)) {}

std::vector<Fault> FileScan::read_scattered(const std::vector<Range>& ranges, const Taker& take) {
  std::vector<Fault> faults;
  if (ranges.empty()) return faults;
  std::uint64_t buffer_bytes = 32 << 10;
  for (const Range& range : ranges) {
    buffer_bytes = std::max(buffer_bytes, round_up(range.size_bytes) + limits::page_bytes);
  }
  const auto staffing = context_.staffing(ranges.size(), buffer_bytes);
  const auto channel = store_->make_channel(staffing.workers * staffing.read_depth, buffer_bytes);
  const auto end_of = [&](std::size_t index) {
    return ranges[index].offset + ranges[index].size_bytes;
  };
  for (std::size_t first = 0, last = 0; first < ranges.size(); first = ++last) {
    const std::span buffer = channel->acquire();
    if (faults.size() >= most_failed_reads) break;
    if (first % 256 == 0) context_.report({"verify", 0, region_.size_bytes});
    const std::uint64_t start = round_down(ranges[first].offset);
    while (last + 1 < ranges.size() && end_of(last + 1) - start <= buffer_bytes) ++last;
    // Direct I/O cannot read a last page that is not whole.
    const std::uint64_t end = std::min(round_up(end_of(last)), region_.size_bytes);
    channel->read(end % limits::page_bytes == 0 ? direct_ : buffered_, start,
                  buffer.first(end - start),
                  [&, first, last, start](const store::Channel::Outcome& read) {
                    if (read.fault) return faults.push_back(*read.fault);
                    for (std::size_t i = first; i <= last; ++i) {
                      take(i, read.bytes.subspan(ranges[i].offset - start, ranges[i].size_bytes));
                    }
                  });
  }
  channel->drain();
  return faults;
}

void FileScan::read_in_order(const std::function<void(std::span<const std::byte>)>& take) {
  const std::uint64_t size = region_.size_bytes;
  const std::uint64_t step = std::min<std::uint64_t>(round_up(size), 8 << 20);
  const aio::Buffer buffers(2 * step);
  const auto read = [&](std::uint64_t offset) {
    const std::span bytes =
        buffers.bytes().subspan(offset % (2 * step), std::min(step, size - offset));
    const std::size_t whole = round_down(bytes.size());
    direct_->read(offset, bytes.first(whole));
    buffered_->read(offset + whole, bytes.subspan(whole));
    return bytes;
  };
  // A read that waits for a rate limit looks for signals, which only this thread may do.
  const std::launch ahead =
      context_.options().rate_limit ? std::launch::deferred : std::launch::async;
  std::future<std::span<std::byte>> next = std::async(std::launch::deferred, read, 0);
  for (std::uint64_t offset = 0; offset < size; offset += step) {
    context_.report({"verify", offset, size});
    const std::span bytes = next.get();
    if (offset + step < size) next = std::async(ahead, read, offset + step);
    take(bytes);
  }
}

FileScan::Outcome FileScan::read_all(const Plan& plan) {
  const std::uint64_t size = region_.size_bytes;
  const std::uint64_t whole_bytes = round_down(size);
  const std::uint64_t block_bytes = std::clamp<std::uint64_t>(
      whole_bytes, limits::page_bytes,
      std::max(context_.options().block_size_bytes, store_->joined_read_bytes()));
  const std::uint64_t whole_count = divide_up(whole_bytes, block_bytes);
  const std::uint64_t block_count = whole_count + (size > whole_bytes ? 1 : 0);
  const auto staffing = context_.staffing(block_count, block_bytes);
  const unsigned task_workers =
      plan.task_count == 0 ? 0 : context_.staffing(plan.task_count, 0).workers;

  Outcome outcome;
  std::mutex mutex;
  std::atomic<bool> gave_up{false};
  aio::WorkerGroup group(context_, "verify", size);
  aio::WorkerGroup::Tickets blocks(group, block_count);
  aio::WorkerGroup::Tickets tasks(group, plan.task_count);

  const auto finish_block = [&](std::uint64_t offset, const store::Channel::Outcome& read) {
    group.advance(read.bytes.size());
    if (!read.fault) return plan.take ? plan.take(offset, read.bytes) : void();
    const std::lock_guard lock(mutex);
    outcome.faults.push_back(*read.fault);
    if (outcome.faults.size() >= most_failed_reads) gave_up = true;
  };
  const auto read_blocks = [&] {
    const auto channel = store_->make_channel(staffing.read_depth, block_bytes);
    while (true) {
      const std::span buffer = channel->acquire();
      const std::optional<std::uint64_t> block = blocks.take();
      if (!block || gave_up) break;
      const bool whole = *block < whole_count;
      const std::uint64_t offset = whole ? *block * block_bytes : whole_bytes;
      const Range range{offset,
                        whole ? std::min(block_bytes, whole_bytes - offset) : size - offset};
      if (plan.wants && !plan.wants(range)) {
        group.advance(range.size_bytes);
        continue;
      }
      channel->read(
          whole ? direct_ : buffered_, offset, buffer.first(range.size_bytes),
          [&, offset](const store::Channel::Outcome& read) { finish_block(offset, read); });
    }
    channel->drain();
  };
  const auto run_tasks = [&] {
    for (auto task = tasks.take(); task && !gave_up; task = tasks.take())
      plan.run_task(*task, group);
  };
  group.run(staffing.workers + task_workers,
            [&](unsigned worker) { worker < staffing.workers ? read_blocks() : run_tasks(); });
  outcome.gave_up = gave_up;
  std::ranges::sort(outcome.faults, {}, &Fault::offset);
  return outcome;
}

} // namespace dscheckpoint::interop
