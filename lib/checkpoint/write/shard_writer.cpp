#include "checkpoint/write/shard_writer.hpp"

#include "aio/channel.hpp"
#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/write/parity_writer.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "format/shard.hpp"
#include "store/file/flusher.hpp"

#include <algorithm>
#include <deque>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::uint64_t blocks_per_flush = 8;
constexpr std::uint64_t fewest_blocks_to_flush = 128;
constexpr std::uint64_t fewest_blocks_to_align = 128; // which keeps the filler under 1%

// A shard being written. Its file is open only from its first block to its last.
struct ShardOutput {
  explicit ShardOutput(const PlannedShard& planned)
      : blocks(planned),
        unwritten(planned.size()), table{std::vector<format::BlockEntry>(planned.size())} {}

  const PlannedShard& blocks;
  std::atomic<std::size_t> next_block{0};
  std::atomic<std::size_t> unwritten;
  std::atomic<std::uint64_t> end_offset{format::shard_header_bytes};
  // If it is aligned, blocks of that size go here, before all the others.
  std::uint64_t aligned_bytes = 0;
  std::atomic<std::uint64_t> aligned_offset{0};
  format::BlockTable table; // each entry belongs to the worker that took its block
  ShardInfo info;
  std::unique_ptr<ParityWriter> parity; // while the file is open

  std::mutex sync_mutex; // keeps the file from being closed under a sync; taken before `mutex`
  std::mutex mutex;      // for the three below
  bool opened = false;
  std::shared_ptr<aio::File> file;
  std::uint64_t reserved_bytes = 0;
};

class ShardWriter {
public:
  ShardWriter(aio::Context& context, Transaction& transaction, const BlockPlan& block_plan,
              const WritePlan& plan)
      : context_(context), attempt_(transaction), block_plan_(block_plan), plan_(plan) {
    std::uint64_t total_bytes = 0;
    for (const PlannedShard& shard : plan.shards) {
      shards_.emplace_back(shard);
      block_count_ += shard.size();
      for (const PlannedBlock* block : shard) {
        total_bytes += block->size_bytes;
        buffer_bytes_ = std::max(buffer_bytes_, round_up(block->size_bytes));
      }
    }
    group_.emplace(context, "save", total_bytes);
  }

  std::vector<ShardInfo> run() {
    auto staffing = context_.staffing(block_count_, buffer_bytes_);
    flusher_.emplace(blocks_per_flush * context_.options().block_size_bytes, staffing.workers);
    // Raw blocks cost so little processor time that there is nothing for a sync to overlap with.
    const bool flushing = plan_.compression != Compression::none && !plan_.volume.in_memory &&
                          block_count_ >= fewest_blocks_to_flush;
    if (flushing) {
      // Some devices take no write during a sync, and the encoders need buffers to go on with.
      const bool affordable = staffing.workers * staffing.depth * buffer_bytes_ <= (32U << 20U);
      if (context_.options().queue_depth == 0 && affordable) staffing.depth *= 2;
      risking_all_of(shards_.front(), [&] { open(shards_.front()); });
      flusher_->time_round_trip([&] { flush(0); });
    }
    // The flusher starts last, so it never waits for a writer whose thread could not be started.
    group_->run(shards_.empty() ? 0 : staffing.workers + (flushing ? 1 : 0), [&](unsigned worker) {
      if (worker == staffing.workers)
        return flusher_->run([&](std::size_t shard) { flush(shard); });
      const std::size_t lane = plan_.volume.serial_writes && plan_.parity == 0 ? worker : 0;
      group_->guarded([&] { work(lane * shards_.size() / staffing.workers, staffing.depth); });
      flusher_->note_writer_ended();
    });
    std::vector<ShardInfo> written;
    for (ShardOutput& shard : shards_) written.push_back(std::move(shard.info));
    return written;
  }

private:
  struct Worker {
    aio::Channel channel;
    std::optional<format::Encoder> encoder;
    std::vector<std::byte> gathered;
  };

  void work(std::size_t first_shard, unsigned depth) {
    Worker worker{.channel{context_, depth, buffer_bytes_}};
    group_->guarded([&] {
      for (std::size_t i = 0; i < shards_.size() && !group_->stopping(); ++i) {
        write_blocks(worker, shards_[(first_shard + i) % shards_.size()]);
      }
    });
    worker.channel.drain(); // also after a failure, to report every write that failed with it
  }

  void write_blocks(Worker& worker, ShardOutput& shard) {
    if (shard.next_block >= shard.blocks.size()) return;
    worker.channel.limit_open_files();
    while (true) {
      worker.channel.poll();
      worker.channel.acquire();
      if (group_->stopping()) return;
      const std::size_t index = shard.next_block++;
      if (index >= shard.blocks.size()) return;
      amending([&] { write_block(worker, shard, index); },
               [&](Fault& fault) { block_plan_.name_contents(*shard.blocks[index], fault); });
    }
  }

  void write_block(Worker& worker, ShardOutput& shard, std::size_t index) {
    const std::shared_ptr<aio::File> file = open(shard);
    if (!file) return;
    const PlannedBlock& block = *shard.blocks[index];
    const std::span buffer = worker.channel.acquire();
    format::BlockEntry& entry = shard.table.blocks[index];
    entry = should_encode(worker.channel) ? fill_encoded(worker, block, buffer)
                                          : fill_raw(block, buffer);
    const std::size_t padded = round_up(entry.stored_bytes);
    entry.file_offset =
        (padded == shard.aligned_bytes ? shard.aligned_offset : shard.end_offset).fetch_add(padded);
    if (shard.parity) shard.parity->coder.add(entry.file_offset, buffer.first(padded));
    worker.channel.start(file, aio::Direction::write, entry.file_offset, buffer.first(padded),
                         [this, &shard, &block](const aio::Transfer& transfer) {
                           block_written(shard, block, transfer);
                         });
  }

  // Writes that pile up, or a long sync, show that storage is the bottleneck, and keep it busy
  // while this block is encoded. When encoding is the slower they drain, and raw blocks make up the
  // rest.
  [[nodiscard]] bool should_encode(const aio::Channel& channel) const {
    if (plan_.compression != Compression::automatic) return plan_.compression == Compression::zstd;
    return !plan_.volume.in_memory &&
           (channel.in_flight() >= divide_up(channel.depth(), 4) || flusher_->busy());
  }

  // The checksum is of the private copy that is written, whatever happens to the original.
  format::BlockEntry fill_raw(const PlannedBlock& block, std::span<std::byte> buffer) const {
    block_plan_.gather(block, buffer);
    const Checksum sum = format::pad_and_checksum(buffer, block.size_bytes);
    return {0,  block.stream_offset, block.size_bytes, block.size_bytes, format::Codec::raw, sum,
            sum};
  }

  format::BlockEntry fill_encoded(Worker& worker, const PlannedBlock& block,
                                  std::span<std::byte> buffer) const {
    if (!worker.encoder) {
      using Effort = format::Encoder::Effort;
      worker.encoder.emplace(plan_.compression == Compression::zstd ? Effort::small : Effort::fast);
      worker.gathered.resize(buffer_bytes_);
    }
    format::BlockEntry entry = fill_raw(block, worker.gathered);
    const std::span content = std::span(worker.gathered).first(block.size_bytes);
    // Encoding pays only if it saves a whole page.
    const std::size_t padded = round_up(content.size());
    const auto encoded =
        worker.encoder->encode(content, block.dtype, buffer.first(padded - limits::page_bytes));
    if (!encoded) {
      std::copy_n(worker.gathered.begin(), padded, buffer.begin());
      return entry;
    }
    entry.codec = encoded->codec;
    entry.stored_bytes = static_cast<std::uint32_t>(encoded->size_bytes);
    entry.stored_checksum = format::pad_and_checksum(buffer, encoded->size_bytes);
    return entry;
  }

  // Storage takes a write faster at a multiple of its size, which the header would spoil for all
  // of them. So in a large raw shard a block of zeros, which no extent names, fills the header up
  // to a whole block; the whole blocks follow, and the short ones go last. Returns its size.
  std::size_t align(ShardOutput& shard) const {
    const std::size_t block_bytes = context_.options().block_size_bytes;
    const auto whole_count = static_cast<std::uint64_t>(
        std::ranges::count(shard.blocks, block_bytes,
                           [](const PlannedBlock* block) { return round_up(block->size_bytes); }));
    const auto size = static_cast<std::uint32_t>(block_bytes - format::shard_header_bytes);
    if (plan_.compression != Compression::none || plan_.volume.serial_writes || size == 0 ||
        whole_count < fewest_blocks_to_align ||
        shard.blocks.size() == limits::max_blocks_per_shard) {
      return 0;
    }
    shard.aligned_offset = shard.aligned_bytes = block_bytes;
    shard.end_offset = (1 + whole_count) * block_bytes;
    const PlannedBlock& last = *shard.blocks.back();
    const Checksum sum = format::checksum(std::vector<std::byte>(size));
    shard.table.blocks.push_back({format::shard_header_bytes, last.stream_offset + last.size_bytes,
                                  size, size, format::Codec::raw, sum, sum});
    return size;
  }

  // Null if it is finished, or another worker has failed to open it.
  std::shared_ptr<aio::File> open(ShardOutput& shard) {
    const std::lock_guard lock(shard.mutex);
    if (std::exchange(shard.opened, true)) return shard.file;
    const aio::Path path = attempt_.claim_shard(shard.blocks.front()->shard);
    auto file =
        std::make_shared<aio::File>(context_, path, aio::Access::create, aio::Caching::direct);
    const std::size_t filler_bytes = align(shard);
    std::uint64_t raw_size =
        format::shard_header_bytes + filler_bytes + format::table_bytes(shard.table.blocks.size());
    for (const PlannedBlock* block : shard.blocks) raw_size += round_up(block->size_bytes);
    if (!plan_.volume.in_memory &&
        file->reserve(raw_size, plan_.compression == Compression::none)) {
      shard.reserved_bytes = raw_size;
    }
    const aio::Buffer start(format::shard_header_bytes + filler_bytes);
    const std::span header = start.bytes().first(format::shard_header_bytes);
    format::encode_shard_header(attempt_.id(), header);
    shard.table.header_checksum = format::checksum(header);
    file->write(0, start.bytes());
    if (plan_.parity > 0) {
      shard.parity =
          std::make_unique<ParityWriter>(format::ParityShape::plan(plan_.parity, raw_size));
      shard.parity->coder.add(0, start.bytes());
    }
    shard.file = std::move(file);
    return shard.file;
  }

  void block_written(ShardOutput& shard, const PlannedBlock& block, const aio::Transfer& transfer) {
    if (std::optional<Fault> fault = transfer.fault()) {
      block_plan_.name_contents(block, *fault);
      return group_->fail(std::move(*fault));
    }
    group_->advance(block.size_bytes);
    const std::size_t index = block.shard - plan_.shards.front().front()->shard;
    flusher_->note_written(index, transfer.bytes().size());
    if (--shard.unwritten > 0 || group_->stopping()) return;
    flusher_->note_finished(index);
    group_->guarded([&] { risking_all_of(shard, [&] { finish(shard); }); });
  }

  void risking_all_of(const ShardOutput& shard, const std::function<void()>& work) const {
    amending(work, [&](Fault& fault) {
      for (const PlannedBlock* block : shard.blocks) block_plan_.name_contents(*block, fault);
    });
  }

  // A failure here fails the save, although the shard's final sync may well succeed.
  void flush(std::size_t index) {
    ShardOutput& shard = shards_[index];
    const std::lock_guard syncing(shard.sync_mutex);
    const std::shared_ptr<aio::File> file = open(shard);
    if (file && !group_->stopping()) risking_all_of(shard, [&] { file->sync(); });
  }

  void finish(ShardOutput& shard) {
    const std::lock_guard syncing(shard.sync_mutex);
    const std::lock_guard lock(shard.mutex);
    const std::shared_ptr<aio::File> file = std::move(shard.file);
    const aio::Buffer table(format::table_bytes(shard.table.blocks.size()));
    format::encode_table(shard.table, table.bytes());
    file->write(shard.end_offset, table.bytes());
    const std::uint64_t size = shard.end_offset + table.size();
    if (size < shard.reserved_bytes) file->resize(size);
    shard.info = {to_utf8(file->path().filename()), size, shard.table.blocks.size(),
                  format::checksum(table.bytes())};
    if (const std::unique_ptr<ParityWriter> parity = std::move(shard.parity)) {
      parity->coder.add(shard.end_offset, table.bytes());
      parity->write(context_, attempt_.claim(format::parity_name(shard.info.name)), shard.info);
    }
    file->sync();
    file->close();
    shard.table = {};
  }

  aio::Context& context_;
  Transaction& attempt_;
  const BlockPlan& block_plan_;
  const WritePlan& plan_;
  std::deque<ShardOutput> shards_;
  std::uint64_t block_count_ = 0;
  std::uint64_t buffer_bytes_ = 0;
  std::optional<aio::WorkerGroup> group_;
  std::optional<Flusher> flusher_;
};

} // namespace

std::vector<ShardInfo> write_shards(aio::Context& context, Transaction& transaction,
                                    const BlockPlan& block_plan, const WritePlan& plan) {
  return ShardWriter(context, transaction, block_plan, plan).run();
}

} // namespace dscheckpoint::checkpoint
