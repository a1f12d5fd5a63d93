#include "checkpoint/read/plain_reader.hpp"

#include "aio/local_ranks.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/pipeline.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

struct Cutting {
  std::uint64_t block_bytes;
  std::uint64_t gap_bytes;       // a gap up to this size costs less than another read
  std::uint64_t own_block_bytes; // a range of this size shares no block, so it can be read in place
  std::uint64_t alignment;       // of the offsets at which a range is cut
};

format::BlockTable cut_into_blocks(std::vector<Extent>& ranges, const Cutting& cutting) {
  std::ranges::sort(ranges, [](const Extent& one, const Extent& other) {
    return std::pair(one.offset, other.size_bytes) < std::pair(other.offset, one.size_bytes);
  });
  format::BlockTable table;
  std::vector<format::BlockEntry>& blocks = table.blocks;
  bool may_extend = false;
  for (const Extent& range : ranges) {
    const std::uint64_t end = range.offset + range.size_bytes;
    std::uint64_t at = std::max(range.offset, table.stream_bytes());
    if (at >= end) continue;
    const bool shares = range.size_bytes < cutting.own_block_bytes;
    may_extend = may_extend && shares && at - table.stream_bytes() <= cutting.gap_bytes;
    const auto limit_of = [&](const format::BlockEntry& block) {
      return round_down(block.stream_offset, cutting.alignment) + cutting.block_bytes;
    };
    for (; at < end; at = table.stream_bytes(), may_extend = true) {
      if (!may_extend || at >= limit_of(blocks.back())) blocks.push_back({at, at});
      format::BlockEntry& block = blocks.back();
      block.stored_bytes = block.decoded_bytes =
          static_cast<std::uint32_t>(std::min(end, limit_of(block)) - block.stream_offset);
    }
    may_extend = shares;
  }
  return table;
}

class PlainInput final : public Input {
public:
  PlainInput(aio::Context& context, const store::Store& store, aio::WorkerGroup& group,
             PlainJob& job)
      : group_(group), file_(*job.file), job_(*job.job) {
    std::uint64_t wanted_bytes = 0;
    for (const Extent& range : job.ranges) wanted_bytes += range.size_bytes;
    // The page cache serves a few small reads better, since it reads ahead of them.
    const std::uint64_t least_bulk_bytes = context.options().block_size_bytes / 4;
    const bool others_read = context.options().shared_reads || aio::local_ranks().on_machine > 1;
    const std::shared_ptr<store::Object> object =
        file_.open({.bulk = wanted_bytes >= least_bulk_bytes,
                    .shared = others_read && job_.takes_much_of(file_.size_bytes())});
    whole_pages_ = object->needs_whole_pages();
    const std::uint64_t joined_bytes = store.joined_read_bytes();
    const std::uint64_t block_bytes =
        joined_bytes > 0 ? joined_bytes : context.options().block_size_bytes;
    const bool may_read_in_place = !whole_pages_ && joined_bytes == 0;
    table_ = cut_into_blocks(job.ranges,
                             {block_bytes, joined_bytes > 0 ? block_bytes / 16 : limits::page_bytes,
                              may_read_in_place ? block_bytes / 4 : UINT64_MAX,
                              whole_pages_ ? limits::page_bytes : 1});
    chosen_ = job_.choose(table_);
    std::shared_ptr<store::Object> tail;
    for (const std::size_t index : chosen_) {
      const format::BlockEntry& block = table_.blocks[index];
      const std::uint64_t begin = round_down(block.file_offset);
      const std::uint64_t end = round_up(block.file_offset + block.stored_bytes);
      if (whole_pages_ && end <= object->status().size_bytes) {
        reads.push_back({object, begin, end - begin});
        continue;
      }
      if (whole_pages_ && !tail) tail = file_.open({}); // the file ends in the middle of a page
      reads.push_back({whole_pages_ ? tail : object, block.file_offset, block.stored_bytes});
    }
    content_bytes = block_bytes;
  }

  std::span<std::byte> destination(std::size_t index) override {
    return whole_pages_ ? std::span<std::byte>() : job_.lend(index, table_.blocks[chosen_[index]]);
  }

  void take(std::size_t index, const store::Channel::Outcome& outcome,
            BlockChecker& /*checker*/) override {
    if (outcome.fault) {
      Fault fault = *outcome.fault;
      file_.explain(fault);
      return group_.fail(std::move(fault));
    }
    const format::BlockEntry& block = table_.blocks[chosen_[index]];
    const std::span content =
        outcome.bytes.subspan(block.file_offset - reads[index].offset, block.stored_bytes);
    if (!group_.stopping()) group_.advance(job_.take(index, block, content));
  }

private:
  aio::WorkerGroup& group_;
  const PlainFile& file_;
  ShardJob& job_;
  bool whole_pages_ = false;
  format::BlockTable table_;
  std::vector<std::size_t> chosen_;
};

} // namespace

void read_plain_files(aio::Context& context, std::span<PlainJob> jobs, std::uint64_t total_bytes) {
  if (jobs.empty()) return;
  const std::unique_ptr<store::Store> store =
      store::open(context, jobs.front().file->place().parent_path());
  aio::WorkerGroup group(context, "load", total_bytes);
  Pass pass{jobs.size(), [&](std::size_t index) {
              return std::make_shared<PlainInput>(context, *store, group, jobs[index]);
            }};
  for (const PlainJob& job : jobs.subspan(1)) {
    for (const Extent& range : job.ranges) {
      pass.later_read_count += divide_up(range.size_bytes, context.options().block_size_bytes);
    }
  }
  run_pass(context, *store, group, pass);
}

} // namespace dscheckpoint::checkpoint
