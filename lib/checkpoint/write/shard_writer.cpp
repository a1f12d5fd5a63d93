#include "checkpoint/write/shard_writer.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/write/block_encoder.hpp"
#include "checkpoint/write/shard_output.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>

namespace dscheckpoint::checkpoint {
namespace {

// The state of one shard. `output` exists only from the shard's first block to its last.
struct ShardSlot {
  // The shard of an empty file has no blocks, but needs one ticket to write its header and table.
  ShardSlot(const aio::WorkerGroup& group, const PlannedShard& shard)
      : planned(shard), tickets(group, std::max<std::size_t>(1, shard.blocks.size())),
        unwritten(shard.blocks.size()) {}

  const PlannedShard& planned;
  aio::WorkerGroup::Tickets tickets;
  std::atomic<std::size_t> unwritten;
  std::mutex mutex; // guards the creation of `output`
  bool opened = false;
  std::unique_ptr<ShardOutput> output;
  ShardInfo info;
};

// A sealed file with shards that are still to be opened.
struct SharedFile {
  std::shared_ptr<SealedOutput> output;
  std::uint64_t next_offset = 0;
};

class ShardWriter {
public:
  ShardWriter(aio::Context& context, const Destination& destination, const BlockPlan& block_plan,
              const std::vector<PlannedShard>& shards, const SaveOptions& options)
      : context_(context), destination_(destination), block_plan_(block_plan), options_(options),
        traits_(destination.transaction.traits()), group_(context, "save", total_bytes(shards)) {
    for (const PlannedShard& shard : shards) {
      shards_.emplace_back(group_, shard);
      block_count_ += shard.blocks.size();
      if (shard.blocks.empty()) continue;
      const PlannedBlock& last = *shard.blocks.back();
      largest_bytes_ = std::max(largest_bytes_, last.stream_offset + last.size_bytes);
    }
  }

  std::vector<ShardInfo> run() {
    constexpr std::uint64_t most_buffered_bytes = std::uint64_t{96} << 20;
    const std::size_t block_bytes = context_.options().block_size_bytes;
    const auto staffing = context_.staffing(block_count_, block_bytes);
    const bool in_lanes = traits_.serial_writes && options_.parity == 0;
    const unsigned lanes = in_lanes ? staffing.workers : 1;
    depth_ = staffing.depth * staffing.workers / lanes;
    // On in-memory storage a write is only a copy, which is fastest on the worker that has the
    // block in its cache. A depth of 0 makes the workers write directly.
    const IoOptions& io = context_.options();
    if (traits_.in_memory && io.queue_depth == 0 && io.backend == Backend::automatic) depth_ = 0;
    const std::uint64_t output_bytes =
        std::min(largest_bytes_, depth_ * std::uint64_t{block_bytes});
    free_outputs_ =
        std::max<std::uint64_t>(lanes + 1, most_buffered_bytes / (output_bytes + 9 * block_bytes));
    // The last argument closes the outputs before run() throws, so that the error also includes the
    // writes that were in flight and failed.
    group_.run(
        shards_.empty() ? 0 : staffing.workers,
        [&](unsigned worker) { work(worker % lanes * shards_.size() / staffing.workers); },
        [&] {
          for (ShardSlot& shard : shards_) shard.output.reset();
          sealed_files_.clear();
        });
    std::vector<ShardInfo> written;
    for (ShardSlot& shard : shards_) written.push_back(std::move(shard.info));
    return written;
  }

private:
  static std::uint64_t total_bytes(const std::vector<PlannedShard>& shards) {
    std::uint64_t total = 0;
    for (const PlannedShard& shard : shards) {
      for (const PlannedBlock* block : shard.blocks) total += block->size_bytes;
    }
    return total;
  }

  void work(std::size_t first_shard) {
    // On in-memory storage, writing a byte costs no more than encoding it, so do not compress.
    const bool pointless = traits_.in_memory && options_.compression == Compression::automatic;
    BlockEncoder encoder(block_plan_, pointless ? Compression::none : options_.compression);
    for (std::size_t i = 0; i < shards_.size(); ++i) {
      ShardSlot& shard = shards_[(first_shard + i) % shards_.size()];
      while (const std::optional<std::uint64_t> index = shard.tickets.take()) {
        if (shard.planned.blocks.empty()) {
          open(shard);
          finish(shard);
          break;
        }
        const PlannedBlock& block = *shard.planned.blocks[*index];
        amending([&] { encoder.write(block, *index, open(shard)); },
                 [&](Fault& fault) { block_plan_.name_contents(block, fault); });
        group_.advance(block.size_bytes);
        if (--shard.unwritten == 0) finish(shard);
      }
    }
  }

  ShardOutput& open(ShardSlot& shard) {
    std::unique_lock lock(shard.mutex);
    if (std::exchange(shard.opened, true) && !shard.output) {
      lock.unlock();
      // Another worker failed to open this shard, so wait until that failure stops the group.
      wait_until([] { return false; });
    }
    if (shard.output) return *shard.output;
    const std::optional<SealedPart>& part = shard.planned.sealed;
    // Open a sealed file's shards in order. A shard cannot finish before its predecessor, so taking
    // the last free output ahead of the predecessor would deadlock.
    if (part && part->offset > 0) {
      wait_until([&] {
        const auto file = sealed_files_.find(part->path);
        return file != sealed_files_.end() && file->second.next_offset == part->offset;
      });
    }
    take_free_output();
    const auto on_failure = [this, &shard](Fault fault, const std::vector<std::size_t>& lost) {
      for (const std::size_t index : lost)
        block_plan_.name_contents(*shard.planned.blocks[index], fault);
      group_.fail(std::move(fault));
    };
    shard.output = std::make_unique<ShardOutput>(
        destination_, shard.planned,
        ShardOutput::Settings{options_.compression == Compression::none, options_.parity, depth_,
                              on_failure, open_sealed(shard.planned)});
    return *shard.output;
  }

  std::shared_ptr<SealedOutput> open_sealed(const PlannedShard& shard) {
    if (!shard.sealed) return nullptr;
    const SealedPart& part = *shard.sealed;
    const auto on_failure = [this, &part](Fault fault) {
      fault.files.push_back(part.path);
      group_.fail(std::move(fault));
    };
    std::shared_ptr<SealedOutput> file;
    if (part.offset == 0) {
      const std::string name = format::sealed_name(destination_.shard_name(shard.number));
      const store::WriteHints hints{true, part.file_bytes, true, depth_, on_failure};
      file = std::make_shared<SealedOutput>(context_, destination_.transaction, name,
                                            part.file_bytes, hints);
    }
    const std::lock_guard lock(mutex_);
    if (!file) file = sealed_files_.at(part.path).output;
    sealed_files_[part.path] = {file, part.offset + part.size_bytes};
    if (part.offset + part.size_bytes == part.file_bytes) sealed_files_.erase(part.path);
    return file;
  }

  // Waits for `done`, and returns with `mutex_` held. Unwinds the worker if the group is stopping.
  std::unique_lock<std::mutex> wait_until(const std::function<bool()>& done) {
    std::unique_lock lock(mutex_);
    while (!output_freed_.wait_for(lock, std::chrono::milliseconds(5), done)) {
      group_.leave_if_stopping();
    }
    return lock;
  }

  void take_free_output() {
    const std::unique_lock lock = wait_until([&] { return free_outputs_ > 0; });
    --free_outputs_;
  }

  void finish(ShardSlot& shard) {
    group_.leave_if_stopping();
    risking_all_of(shard, [&] { shard.info = shard.output->finish(); });
    shard.output.reset();
    const std::lock_guard lock(mutex_);
    ++free_outputs_;
    output_freed_.notify_all();
  }

  void risking_all_of(const ShardSlot& shard, const std::function<void()>& work) const {
    amending(work, [&](Fault& fault) {
      for (const PlannedBlock* block : shard.planned.blocks)
        block_plan_.name_contents(*block, fault);
    });
  }

  aio::Context& context_;
  const Destination& destination_;
  const BlockPlan& block_plan_;
  const SaveOptions& options_;
  store::Traits traits_;
  aio::WorkerGroup group_; // must outlive `shards_`, which report failures to it
  std::deque<ShardSlot> shards_;
  std::uint64_t block_count_ = 0;
  std::uint64_t largest_bytes_ = 0; // the content size of the largest shard
  unsigned depth_ = 1;

  std::mutex mutex_;
  std::condition_variable output_freed_;
  std::uint64_t free_outputs_ = 0; // how many more may be opened; bounds the buffer memory
  std::map<std::string_view, SharedFile> sealed_files_; // by path
};

} // namespace

std::vector<ShardInfo> write_shards(aio::Context& context, const Destination& destination,
                                    const BlockPlan& block_plan,
                                    const std::vector<PlannedShard>& shards,
                                    const SaveOptions& options) {
  return ShardWriter(context, destination, block_plan, shards, options).run();
}

} // namespace dscheckpoint::checkpoint
