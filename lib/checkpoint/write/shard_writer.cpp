#include "checkpoint/write/shard_writer.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/write/block_encoder.hpp"
#include "checkpoint/write/shard_output.hpp"

#include <algorithm>
#include <deque>

namespace dscheckpoint::checkpoint {
namespace {

// A shard's output exists only from its first block to its last.
struct ShardSlot {
  ShardSlot(const aio::WorkerGroup& group, const PlannedShard& planned)
      : blocks(planned), tickets(group, planned.size()), unwritten(planned.size()) {}

  const PlannedShard& blocks;
  aio::WorkerGroup::Tickets tickets;
  std::atomic<std::size_t> unwritten;
  std::mutex mutex; // for opening
  bool opened = false;
  std::unique_ptr<ShardOutput> output;
  ShardInfo info;
};

class ShardWriter {
public:
  ShardWriter(aio::Context& context, const Destination& destination, const BlockPlan& block_plan,
              const std::vector<PlannedShard>& shards, const SaveOptions& options)
      : context_(context), destination_(destination), block_plan_(block_plan), options_(options),
        traits_(destination.transaction.traits()), group_(context, "save", total_bytes(shards)) {
    for (const PlannedShard& shard : shards) {
      shards_.emplace_back(group_, shard);
      block_count_ += shard.size();
      for (const PlannedBlock* block : shard) {
        buffer_bytes_ = std::max(buffer_bytes_, round_up(block->size_bytes));
      }
    }
  }

  std::vector<ShardInfo> run() {
    constexpr std::uint64_t fewest_blocks_to_sync_early = 128;
    auto staffing = context_.staffing(block_count_, buffer_bytes_);
    // Raw blocks cost so little processor time that there is nothing for a sync to overlap with.
    syncs_early_ = options_.compression != Compression::none && !traits_.in_memory &&
                   block_count_ >= fewest_blocks_to_sync_early;
    if (syncs_early_) {
      // Some devices take no write during a sync, and the encoders need buffers to go on with.
      const bool affordable = staffing.workers * staffing.depth * buffer_bytes_ <= (32U << 20U);
      if (context_.options().queue_depth == 0 && affordable) staffing.depth *= 2;
      risking_all_of(shards_.front(), [&] { open(shards_.front()); });
    }
    group_.run(shards_.empty() ? 0 : staffing.workers, [&](unsigned worker) {
      const std::size_t lane = traits_.serial_writes && options_.parity == 0 ? worker : 0;
      work(lane * shards_.size() / staffing.workers, staffing.depth);
    });
    std::vector<ShardInfo> written;
    for (ShardSlot& shard : shards_) written.push_back(std::move(shard.info));
    return written;
  }

private:
  struct Worker {
    std::unique_ptr<store::Channel> channel;
    unsigned depth;
    BlockEncoder encoder;
  };

  static std::uint64_t total_bytes(const std::vector<PlannedShard>& shards) {
    std::uint64_t total = 0;
    for (const PlannedShard& shard : shards) {
      for (const PlannedBlock* block : shard) total += block->size_bytes;
    }
    return total;
  }

  void work(std::size_t first_shard, unsigned depth) {
    Worker worker{destination_.store.make_channel(depth, buffer_bytes_),
                  depth,
                  {block_plan_, options_.compression}};
    group_.guarded([&] {
      for (std::size_t i = 0; i < shards_.size() && !group_.stopping(); ++i) {
        write_blocks(worker, shards_[(first_shard + i) % shards_.size()]);
      }
    });
    worker.channel->drain(); // also after a failure, to report every write that failed with it
  }

  void write_blocks(Worker& worker, ShardSlot& shard) {
    if (shard.tickets.all_taken()) return;
    worker.channel->limit_open_objects();
    while (true) {
      worker.channel->poll();
      const std::span buffer = worker.channel->acquire();
      const std::optional<std::uint64_t> index = shard.tickets.take();
      if (!index) return;
      amending([&] { write_block(worker, shard, *index, buffer); },
               [&](Fault& fault) { block_plan_.name_contents(*shard.blocks[*index], fault); });
    }
  }

  void write_block(Worker& worker, ShardSlot& shard, std::size_t index,
                   std::span<std::byte> buffer) {
    ShardOutput* const output = open(shard);
    if (output == nullptr) return;
    // Writes that pile up show that storage is the bottleneck, and keep it busy while this block is
    // encoded. When encoding is the slower they drain, and raw blocks make up the rest.
    const bool behind =
        !traits_.in_memory &&
        (worker.channel->in_flight() >= divide_up(worker.depth, 4) || output->has_backlog());
    const PlannedBlock& block = *shard.blocks[index];
    const format::BlockEntry entry = worker.encoder.fill(block, buffer, behind);
    output->add(*worker.channel, index, entry, buffer.first(round_up(entry.stored_bytes)),
                [this, &shard, &block](const store::Channel::Outcome& outcome) {
                  block_written(shard, block, outcome.fault);
                });
  }

  // Null if another worker has failed to open it.
  ShardOutput* open(ShardSlot& shard) {
    const std::lock_guard lock(shard.mutex);
    if (std::exchange(shard.opened, true)) return shard.output.get();
    ShardOutput::Settings settings{context_.options().block_size_bytes,
                                   options_.compression == Compression::none, options_.parity};
    if (syncs_early_) {
      settings.on_failure = [this, &shard](const Fault& fault) {
        group_.guarded([&] { risking_all_of(shard, [&] { throw Error(fault); }); });
      };
    }
    shard.output = std::make_unique<ShardOutput>(destination_, shard.blocks, std::move(settings));
    return shard.output.get();
  }

  void block_written(ShardSlot& shard, const PlannedBlock& block, std::optional<Fault> fault) {
    if (fault) {
      block_plan_.name_contents(block, *fault);
      return group_.fail(std::move(*fault));
    }
    group_.advance(block.size_bytes);
    if (--shard.unwritten > 0 || group_.stopping()) return;
    const std::unique_ptr<ShardOutput> output = std::move(shard.output);
    group_.guarded([&] { risking_all_of(shard, [&] { shard.info = output->finish(); }); });
  }

  void risking_all_of(const ShardSlot& shard, const std::function<void()>& work) const {
    amending(work, [&](Fault& fault) {
      for (const PlannedBlock* block : shard.blocks) block_plan_.name_contents(*block, fault);
    });
  }

  aio::Context& context_;
  const Destination& destination_;
  const BlockPlan& block_plan_;
  const SaveOptions& options_;
  store::Traits traits_;
  aio::WorkerGroup group_; // before the shards, whose failures it takes until they are gone
  std::deque<ShardSlot> shards_;
  std::uint64_t block_count_ = 0;
  std::uint64_t buffer_bytes_ = 0;
  bool syncs_early_ = false;
};

} // namespace

std::vector<ShardInfo> write_shards(aio::Context& context, const Destination& destination,
                                    const BlockPlan& block_plan,
                                    const std::vector<PlannedShard>& shards,
                                    const SaveOptions& options) {
  return ShardWriter(context, destination, block_plan, shards, options).run();
}

} // namespace dscheckpoint::checkpoint
