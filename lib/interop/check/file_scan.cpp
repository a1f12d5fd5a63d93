#include "interop/check/file_scan.hpp"

#include "aio/channel.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>
#include <future>

namespace dscheckpoint::interop {
namespace {

// A dead disk fails every read, and may take seconds over each.
constexpr std::size_t most_failed_reads = 100;

class OpenedFile final : public Source {
public:
  explicit OpenedFile(std::shared_ptr<aio::File> file) : file_(std::move(file)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    file_->read(offset, out);
  }

private:
  std::shared_ptr<aio::File> file_;
};

} // namespace

Region open_region(aio::Context& context, const aio::Path& path) {
  const auto file = std::make_shared<aio::File>(context, path, aio::Access::read);
  return {std::make_shared<OpenedFile>(file), 0, file->status().size_bytes};
}

FileScan::FileScan(aio::Context& context, const aio::Path& path)
    : context_(context), buffered_(std::make_shared<aio::File>(context, path, aio::Access::read)),
      direct_(std::make_shared<aio::File>(context, path, aio::Access::read, aio::Caching::direct)),
      status_(buffered_->status()), region_{std::make_shared<OpenedFile>(buffered_), 0,
                                            status_.size_bytes} {
  buffered_->drop_cache();
}

bool FileScan::changed() const {
  const aio::FileStatus now = direct_->status();
  return now.size_bytes != status_.size_bytes || now.modified_ns != status_.modified_ns ||
         now.inode != status_.inode;
}

std::vector<Fault> FileScan::read_scattered(const std::vector<Range>& ranges, const Taker& take) {
  std::vector<Fault> faults;
  if (ranges.empty()) return faults;
  std::uint64_t buffer_bytes = 32 << 10;
  for (const Range& range : ranges) {
    buffer_bytes = std::max(buffer_bytes, round_up(range.size_bytes) + limits::page_bytes);
  }
  const auto staffing = context_.staffing(ranges.size(), buffer_bytes);
  aio::Channel channel(context_, staffing.workers * staffing.read_depth, buffer_bytes);
  const auto end_of = [&](std::size_t index) {
    return ranges[index].offset + ranges[index].size_bytes;
  };
  for (std::size_t first = 0, last = 0; first < ranges.size(); first = ++last) {
    const std::span buffer = channel.acquire();
    if (faults.size() >= most_failed_reads) break;
    if (first % 256 == 0) context_.report({"verify", 0, status_.size_bytes});
    const std::uint64_t start = round_down(ranges[first].offset);
    while (last + 1 < ranges.size() && end_of(last + 1) - start <= buffer_bytes) ++last;
    // Direct I/O cannot read a last page that is not whole.
    const std::uint64_t end = std::min(round_up(end_of(last)), status_.size_bytes);
    channel.start(
        end % limits::page_bytes == 0 ? direct_ : buffered_, aio::Direction::read, start,
        buffer.first(end - start), [&, first, last, start](const aio::Transfer& transfer) {
          if (transfer.fault()) return faults.push_back(*transfer.fault());
          for (std::size_t i = first; i <= last; ++i) {
            take(i, transfer.bytes().subspan(ranges[i].offset - start, ranges[i].size_bytes));
          }
        });
  }
  channel.drain();
  return faults;
}

void FileScan::read_in_order(const std::function<void(std::span<const std::byte>)>& take) {
  const std::uint64_t size = status_.size_bytes;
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
  const std::uint64_t size = status_.size_bytes;
  const std::uint64_t whole_bytes = round_down(size);
  const std::uint64_t block_bytes = std::clamp<std::uint64_t>(whole_bytes, limits::page_bytes,
                                                              context_.options().block_size_bytes);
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

  const auto finish_block = [&](std::uint64_t offset, const aio::Transfer& transfer) {
    group.advance(transfer.bytes().size());
    if (!transfer.fault()) return plan.take ? plan.take(offset, transfer.bytes()) : void();
    const std::lock_guard lock(mutex);
    outcome.faults.push_back(*transfer.fault());
    if (outcome.faults.size() >= most_failed_reads) gave_up = true;
  };
  const auto read_blocks = [&] {
    aio::Channel channel(context_, staffing.read_depth, block_bytes);
    while (true) {
      const std::span buffer = channel.acquire();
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
      channel.start(whole ? direct_ : buffered_, aio::Direction::read, offset,
                    buffer.first(range.size_bytes),
                    [&, offset](const aio::Transfer& transfer) { finish_block(offset, transfer); });
    }
    channel.drain();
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
