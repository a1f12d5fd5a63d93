#include "checkpoint/write/seal_writer.hpp"

#include "aio/worker_group.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/write/shard_output.hpp"
#include "checkpoint/write/xor_writer.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/pack.hpp"
#include "format/sealed.hpp"
#include "store/saves.hpp"

#include <deque>
#include <set>

namespace dscheckpoint::checkpoint {
namespace {

// Adds the shards of one group's files to a manifest.
class SealWriter {
public:
  SealWriter(aio::Context& context, const Destination& destination, store::Stored& stored,
             const std::vector<const FileToSeal*>& files, double parity)
      : context_(context), destination_(destination),
        block_bytes_(context.options().block_size_bytes), stored_(stored),
        first_shard_(stored.manifest.shards.size()) {
    for (const FileToSeal* file : files) plan(*file, parity);
  }

  [[nodiscard]] const std::vector<PlannedShard>& planned() const { return planned_; }

  void run(const format::ParityPlan& parity) {
    parity_ = parity;
    stored_.manifest.shards.resize(first_shard_ + planned_.size());
    aio::WorkerGroup group(context_, "seal", total_bytes_);
    const auto staffing = context_.staffing(blocks_.size() + planned_.size(), block_bytes_);
    group.run(staffing.workers, [&](unsigned /*worker*/) { work(group, staffing.read_depth); });
    add_xor_shard(context_, destination_, parity_, stored_, first_shard_);
  }

private:
  // A shard being written. It lives until its last block has been added.
  struct OpenShard {
    const PlannedShard& planned;
    std::shared_ptr<store::Object> file;
    std::shared_ptr<store::Object> tail; // the same file, for a last block that ends mid-page
    ShardOutput output;
    std::atomic<std::size_t> left_count;
  };

  [[nodiscard]] std::vector<Extent> extents_of(std::size_t first_shard, std::uint64_t offset,
                                               std::uint64_t size_bytes) const {
    std::vector<Extent> extents;
    for (const PlannedShard& shard : std::span(planned_).subspan(first_shard)) {
      const SealedPart& part = shard.sealed.value();
      const std::uint64_t from = std::max(offset, part.offset);
      const std::uint64_t to = std::min(offset + size_bytes, part.offset + part.size_bytes);
      if (from < to) extents.push_back({shard.number, from - part.offset, to - from});
    }
    return extents;
  }

  void plan(const FileToSeal& file, double parity) {
    std::vector<PlannedBlock*> own;
    for (std::uint64_t at = 0; at < file.size_bytes; at += block_bytes_) {
      own.push_back(&blocks_.emplace_back());
      own.back()->size_bytes =
          static_cast<std::uint32_t>(std::min(block_bytes_, file.size_bytes - at));
    }
    const std::size_t first = planned_.size();
    const std::uint64_t shard_bytes =
        parity > 0 ? shard_bytes_with_parity(file.size_bytes, UINT64_MAX / 2, block_bytes_, parity)
                   : file.size_bytes;
    place_file({.path = file.path,
                .name = format::sealed_name(destination_.shard_name(first_shard_ + first)),
                .file_bytes = file.size_bytes,
                .in_place = true},
               own, shard_bytes, first_shard_, planned_);
    if (file.is_private) private_paths_.insert(file.path);
    total_bytes_ += file.size_bytes;
    Manifest& manifest = stored_.manifest;
    manifest.files.push_back({.path = file.path,
                              .size_bytes = file.size_bytes,
                              .data = extents_of(first, 0, file.size_bytes),
                              .sealed = true});
    for (const auto& [info, offset] : file.tensors) {
      manifest.tensors.push_back(info);
      manifest.tensors.back().pieces = {
          {std::nullopt, extents_of(first, offset, byte_size(info.dtype, info.shape))}};
    }
  }

  std::shared_ptr<OpenShard> open(const PlannedShard& planned) {
    const SealedPart& part = planned.sealed.value();
    const auto open_file = [&](bool bulk) {
      return open_recorded_sealed(context_, stored_, part, {.bulk = bulk});
    };
    const bool has_tail = part.size_bytes % limits::page_bytes != 0;
    const bool has_pages = planned.blocks.size() > (has_tail ? 1 : 0);
    // The manifest holds the table's checksum. For a private file, a secret ID in the shard's
    // header keeps that checksum from revealing anything about the content.
    ShardOutput::Settings settings{.raw = true, .parity = parity_.own_share};
    if (private_paths_.contains(part.path)) settings.header_id = store::new_id();
    return std::shared_ptr<OpenShard>(new OpenShard{
        planned, has_pages ? open_file(true) : nullptr, has_tail ? open_file(false) : nullptr,
        ShardOutput(destination_, planned, std::move(settings)), planned.blocks.size()});
  }

  // Returns the next block's shard and index, or a null shard when none is left. An empty file's
  // shard is returned once, with an index past the end.
  std::pair<std::shared_ptr<OpenShard>, std::size_t> claim() {
    const std::lock_guard lock(mutex_);
    if (!current_ && next_shard_ == planned_.size()) return {};
    if (!current_) current_ = open(planned_[next_shard_++]);
    std::pair claimed(current_, next_block_++);
    if (next_block_ >= current_->planned.blocks.size()) {
      current_.reset();
      next_block_ = 0;
    }
    return claimed;
  }

  void add(OpenShard& shard, std::size_t index, std::span<std::byte> padded) {
    const PlannedBlock& block = *shard.planned.blocks[index];
    const Checksum sum = format::pad_and_checksum(padded, block.size_bytes);
    shard.output.add(
        index,
        {0, block.stream_offset, block.size_bytes, block.size_bytes, format::Codec::raw, sum, sum},
        padded);
    if (--shard.left_count == 0) finish(shard);
  }

  void finish(OpenShard& shard) {
    stored_.manifest.shards[shard.planned.number] = shard.output.finish();
  }

  void work(aio::WorkerGroup& group, unsigned depth) {
    const std::unique_ptr<store::Channel> channel =
        destination_.store.make_channel(depth, block_bytes_);
    for (std::span buffer = channel->acquire(); !group.stopping(); buffer = channel->acquire()) {
      const auto claimed = claim();
      if (!claimed.first) break;
      OpenShard& shard = *claimed.first;
      if (shard.planned.blocks.empty()) {
        finish(shard);
        continue;
      }
      const PlannedBlock& block = *shard.planned.blocks[claimed.second];
      const std::uint64_t offset = shard.planned.sealed.value().offset + block.stream_offset;
      buffer = buffer.first(round_up(block.size_bytes));
      group.advance(block.size_bytes);
      if (buffer.size() != block.size_bytes) {
        shard.tail->read(offset, buffer.first(block.size_bytes));
        add(shard, claimed.second, buffer);
        continue;
      }
      channel->read(shard.file, offset, buffer,
                    [this, claimed](const store::Channel::Outcome& outcome) {
                      if (outcome.fault) throw Error(*outcome.fault);
                      add(*claimed.first, claimed.second, outcome.bytes);
                    });
      channel->limit_open_objects();
    }
    channel->drain();
  }

  aio::Context& context_;
  const Destination& destination_;
  std::uint64_t block_bytes_;
  store::Stored& stored_;
  std::size_t first_shard_;
  std::set<std::string> private_paths_;
  std::deque<PlannedBlock> blocks_;
  std::vector<PlannedShard> planned_;
  std::uint64_t total_bytes_ = 0;
  format::ParityPlan parity_;

  std::mutex mutex_; // guards the members below
  std::size_t next_shard_ = 0;
  std::size_t next_block_ = 0;
  std::shared_ptr<OpenShard> current_;
};

// Adds each file's checksum to the manifest. With `with_copies`, also stores the files' contents in
// packs: shards that hold copies for repair() to use.
void add_small_files(aio::Context& context, const Destination& destination, store::Stored& stored,
                     const std::vector<const FileToSeal*>& files, bool with_copies) {
  Manifest& manifest = stored.manifest;
  std::string copies;
  const auto write_pack = [&] {
    if (copies.empty()) return;
    ShardInfo shard{.name = destination.shard_name(manifest.shards.size())};
    const auto out = destination.transaction.create(shard.name, {});
    out->append(format::encode_pack(manifest.id, std::exchange(copies, {}), shard));
    out->finish();
    manifest.shards.push_back(std::move(shard));
  };
  for (const FileToSeal* file : files) {
    context.poll();
    FileInfo info{.path = file->path, .size_bytes = file->size_bytes, .sealed = true};
    const std::string content = open_recorded_sealed(context, stored, format::whole_part(info), {})
                                    ->read_start(info.size_bytes);
    info.checksum = format::checksum(bytes_of(content));
    if (with_copies && !content.empty()) {
      if (copies.size() + content.size() > format::most_pack_bytes) write_pack();
      info.data = {{manifest.shards.size(), copies.size(), content.size()}};
      copies += content;
    }
    manifest.files.push_back(std::move(info));
  }
  write_pack();
}

} // namespace

Written write_seal(aio::Context& context, const Destination& destination,
                   const std::vector<FileToSeal>& files, double parity) {
  std::map<std::size_t, std::vector<const FileToSeal*>> groups;
  std::vector<const FileToSeal*> small;
  std::vector<const FileToSeal*> large;
  for (const FileToSeal& file : files) {
    (file.is_small ? small : large).push_back(&file);
    if (!file.is_small) groups[file.group].push_back(&file);
  }
  // Which files an XOR shard can afford to cover depends on the size of all groups together.
  store::Stored stored{destination.directory};
  format::ParityPlan plan;
  if (store::Stored trial = stored; parity > 0) {
    plan =
        plan_parity({}, SealWriter(context, destination, trial, large, parity).planned(), parity);
  }
  sign(stored.manifest, destination);
  stored.manifest.in_place = true;
  for (const auto& group : groups) {
    SealWriter(context, destination, stored, group.second, parity).run(plan);
  }
  add_small_files(context, destination, stored, small, parity > 0);
  format::check_contents(stored.manifest);
  format::check_extents(stored.manifest);
  return {std::move(stored.manifest)};
}

} // namespace dscheckpoint::checkpoint
