#include "checkpoint/read/shard_reader.hpp"

#include "aio/local_ranks.hpp"
#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/extent_index.hpp"
#include "dscheckpoint/aio.hpp"
#include "format/checksum.hpp"
#include "format/sealed.hpp"
#include "store/sealed.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

namespace dscheckpoint::checkpoint {
namespace {

// Runs `work`, which checks a range of a file, and says in its errors which range that is.
template <class Work>
decltype(auto) checking(const aio::Path& path, std::uint64_t offset, std::uint64_t size,
                        Work work) {
  return amending(work, [&](Fault& fault) {
    if (!fault.path.empty()) return;
    const ErrorKind kind = fault.kind;
    fault = damage_in(path, fault.cause);
    fault.kind = kind;
    fault.offset = offset;
    fault.bytes_expected = size;
  });
}

format::BlockTable load_table(store::Object& file, const ShardInfo& shard) {
  const aio::Buffer bytes(format::table_bytes(shard.block_count));
  const std::uint64_t offset = format::shard_file_bytes(shard) - bytes.size();
  file.read(offset, bytes.bytes());
  return checking(file.path(), offset, bytes.size(),
                  [&] { return format::decode_table(bytes.bytes(), shard); });
}

void check_header(store::Object& file, const format::BlockTable& table) {
  const aio::Buffer header(format::shard_header_bytes);
  file.read(0, header.bytes());
  checking(file.path(), 0, header.size(), [&] {
    if (format::checksum(header.bytes()) != table.header_checksum) {
      malformed("checksum mismatch in the shard's header");
    }
  });
}

std::shared_ptr<store::Object> as_recorded(aio::Context& context, const store::Stored& stored,
                                           std::shared_ptr<store::Object> file,
                                           const aio::Path& path, std::string_view what,
                                           std::uint64_t size_bytes) {
  if (!file) {
    check_not_replaced(context, stored);
    throw Error(damage_in(path, text("the {} is missing", what)));
  }
  const store::ObjectStatus& status = file->status();
  if (!status.regular) {
    throw Error(damage_in(path, text("the {} is not a regular file", what)));
  }
  if (status.size_bytes != size_bytes) {
    Fault fault = damage_in(path, status.size_bytes < size_bytes
                                      ? text("the {} is truncated", what)
                                      : text("the {} is longer than the manifest says", what));
    fault.offset = std::min(status.size_bytes, size_bytes);
    fault.bytes_expected = size_bytes;
    fault.bytes_done = status.size_bytes;
    throw Error(std::move(fault));
  }
  return file;
}

// One transfer, which reads the blocks at positions [begin, end) of ShardInput::order.
struct Read {
  std::size_t begin;
  std::size_t end;
  std::size_t size_bytes;
};

// A shard being read. It lives, and keeps its file open, until its last block has been handled.
struct ShardInput {
  std::size_t index;
  ShardJob* job;
  std::shared_ptr<store::Object> file; // holds the blocks: the shard or its sealed file
  const SealedPart* sealed;
  std::shared_ptr<store::Object> tail; // the sealed file, for a last block that ends mid-page
  format::BlockTable table;
  std::vector<std::size_t> chosen;
  std::vector<std::size_t> order; // positions in `chosen`, in the order of reading
  std::vector<Read> reads;
  std::size_t largest_bytes = 0; // the size of the largest read
  std::size_t next_read = 0;

  [[nodiscard]] const format::BlockEntry& block_at(std::size_t place) const {
    return table.blocks[chosen[order[place]]];
  }
  [[nodiscard]] bool is_tail(const format::BlockEntry& block) const {
    return tail && block.stored_bytes % limits::page_bytes != 0;
  }

  [[nodiscard]] std::uint64_t offset_of(const format::BlockEntry& block) const {
    return sealed != nullptr ? sealed->offset + block.stream_offset : block.file_offset;
  }
};

void plan_reads(ShardInput& shard, std::size_t joined_bytes) {
  shard.order.resize(shard.chosen.size());
  std::iota(shard.order.begin(), shard.order.end(), 0);
  if (joined_bytes > 0) {
    std::ranges::sort(shard.order, {}, [&](std::size_t position) {
      return shard.table.blocks[shard.chosen[position]].file_offset;
    });
  }
  for (std::size_t place = 0; place < shard.order.size(); ++place) {
    const format::BlockEntry& block = shard.block_at(place);
    const std::size_t size = round_up(block.stored_bytes);
    const auto can_join = [&](const Read& last) {
      return last.size_bytes + size <= joined_bytes && !shard.is_tail(block) &&
             shard.block_at(last.begin).file_offset + last.size_bytes == block.file_offset;
    };
    if (place == 0 || !can_join(shard.reads.back())) shard.reads.push_back({place, place, 0});
    Read& read = shard.reads.back();
    ++read.end;
    read.size_bytes += size;
    shard.largest_bytes = std::max(shard.largest_bytes, read.size_bytes);
  }
}

// Checks and decodes blocks for one worker. The output buffer is page-aligned, so it can be pinned
// for a GPU copy.
class BufferedOpener {
public:
  std::span<const std::byte> open(const format::BlockEntry& block,
                                  std::span<const std::byte> stored) {
    if (block.codec != format::Codec::raw && room_.size() < block.decoded_bytes) {
      room_ = aio::Buffer(std::bit_ceil(round_up(block.decoded_bytes)));
    }
    return opener_.open(block, stored, room_.bytes());
  }

private:
  format::BlockOpener opener_;
  aio::Buffer room_;
};

class ShardReader {
public:
  ShardReader(aio::Context& context, const store::Stored& stored, const ReadPlan& plan)
      : context_(context), stored_(stored), plan_(plan),
        store_(store::open(context, stored.directory)),
        group_(context, plan.phase, plan.total_bytes), extent_index_(stored.manifest) {}

  std::vector<ShardFault> run() {
    // The first shard's blocks tell how large the buffers will be, and so how many are affordable.
    std::uint64_t block_count = 0;
    std::size_t buffer_bytes = 0;
    if (open_next()) {
      block_count = current_->chosen.size();
      for (const format::BlockEntry& block : current_->table.blocks) {
        buffer_bytes = std::max<std::size_t>(buffer_bytes, round_up(block.decoded_bytes));
      }
    }
    for (std::size_t i = next_job_; i < plan_.jobs.size(); ++i) {
      block_count += stored_.manifest.shards[plan_.jobs[i].first].block_count;
    }
    const unsigned workers = context_.staffing(block_count, buffer_bytes).workers;
    group_.run(current_ ? workers : 0, [&](unsigned) { work(block_count, workers); });
    std::ranges::stable_sort(faults_, {}, [](const ShardFault& found) {
      return std::tie(found.fault.path, found.fault.offset);
    });
    return std::move(faults_);
  }

private:
  struct Claim {
    std::shared_ptr<ShardInput> shard;
    Read read;
  };

  [[nodiscard]] unsigned depth_for(std::uint64_t block_count, std::size_t buffer_bytes,
                                   unsigned workers) const {
    // Object storage has a long time to first byte, and needs this many requests for full speed.
    constexpr unsigned least_requests = 24;
    const auto staffing = context_.staffing(block_count, buffer_bytes);
    const unsigned depth = staffing.read_depth * std::min(staffing.workers, workers) / workers;
    if (buffer_bytes > store_->joined_read_bytes() || context_.options().queue_depth != 0) {
      return std::max(depth, 1U);
    }
    return std::max(least_requests / workers, 4U);
  }

  void work(std::uint64_t block_count, unsigned workers) {
    BufferedOpener opener;
    std::unique_ptr<store::Channel> channel;
    std::size_t buffer_bytes = 0;
    std::size_t last_shard = SIZE_MAX;
    while (const std::optional<Claim> claim = next_read()) {
      const ShardInput& shard = *claim->shard;
      if (shard.largest_bytes > buffer_bytes) {
        if (channel) channel->drain();
        buffer_bytes = shard.largest_bytes;
        channel = store_->make_channel(depth_for(block_count, buffer_bytes, workers), buffer_bytes);
      }
      if (std::exchange(last_shard, shard.index) != shard.index) channel->limit_open_objects();
      const format::BlockEntry& first = shard.block_at(claim->read.begin);
      const std::span buffer = channel->acquire().first(claim->read.size_bytes);
      if (shard.is_tail(first)) {
        take_blocks(opener, *claim, read_tail(shard, first, buffer));
        continue;
      }
      channel->read(shard.file, shard.offset_of(first), buffer,
                    [this, &opener, claim = *claim](const store::Channel::Outcome& outcome) {
                      take_blocks(opener, claim, outcome);
                    });
      channel->acquire(); // wait for a free buffer first, so that the next claim is read at once
    }
    if (channel) channel->drain();
  }

  static store::Channel::Outcome read_tail(const ShardInput& shard, const format::BlockEntry& block,
                                           std::span<std::byte> buffer) {
    std::ranges::fill(buffer.subspan(block.stored_bytes), std::byte{0});
    try {
      shard.tail->read(shard.offset_of(block), buffer.first(block.stored_bytes));
      return {buffer};
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::interrupted) throw;
      return {buffer, error.fault(), loses_bytes(error)};
    }
  }

  void take_blocks(BufferedOpener& opener, const Claim& claim, store::Channel::Outcome outcome) {
    std::span rest = outcome.bytes;
    for (std::size_t place = claim.read.begin; place < claim.read.end; ++place) {
      outcome.bytes = rest.first(round_up(claim.shard->block_at(place).stored_bytes));
      rest = rest.subspan(outcome.bytes.size());
      take_block(opener, *claim.shard, place, outcome);
    }
  }

  void take_block(BufferedOpener& opener, const ShardInput& shard, std::size_t place,
                  const store::Channel::Outcome& outcome) {
    const format::BlockEntry& block = shard.block_at(place);
    std::span<const std::byte> content;
    try {
      if (outcome.fault && outcome.unreadable) throw store::Unreadable(*outcome.fault);
      if (outcome.fault) throw Error(*outcome.fault);
      content = checking(shard.file->path(), shard.offset_of(block),
                         shard.sealed != nullptr ? block.stored_bytes : outcome.bytes.size(),
                         [&] { return opener.open(block, outcome.bytes); });
    } catch (const Error& error) {
      return report(error, {shard.index, block.stream_offset, block.decoded_bytes});
    }
    if (!group_.stopping()) group_.advance(shard.job->take(shard.order[place], block, content));
  }

  std::optional<Claim> next_read() {
    const std::lock_guard lock(shard_mutex_);
    if (group_.stopping() || (!current_ && !open_next())) return std::nullopt;
    Claim claim{current_, current_->reads[current_->next_read++]};
    if (current_->next_read == current_->reads.size()) current_.reset();
    return claim;
  }

  // Makes the next shard that has blocks to read the current one.
  bool open_next() {
    while (!current_ && next_job_ < plan_.jobs.size() && !group_.stopping()) {
      const auto [index, job] = plan_.jobs[next_job_++];
      try {
        current_ = prepare(index, *job);
      } catch (const Error& error) {
        report(error, {index, 0, limits::max_total_bytes});
      }
    }
    return current_ != nullptr;
  }

  std::shared_ptr<ShardInput> prepare(std::size_t index, ShardJob& job) {
    const ShardInfo& info = stored_.manifest.shards[index];
    const store::ReadHints hints{.bulk = true,
                                 .from_storage = plan_.verifying,
                                 .shared = others_read_ && job.takes_much_of(info)};
    ShardInput shard{
        index, &job,
        open_recorded(context_, stored_, info.name, format::shard_file_bytes(info), hints),
        info.sealed ? &*info.sealed : nullptr};
    shard.table = load_table(*shard.file, info);
    if (plan_.verifying) {
      try {
        check_header(*shard.file, shard.table);
      } catch (const Error& error) {
        report(error, {index, 0, 0});
      }
    }
    shard.chosen =
        parsing(shard.file->path(), store::damage_advice, [&] { return job.choose(shard.table); });
    if (shard.sealed != nullptr) open_sealed_file(shard, hints);
    plan_reads(shard, store_->joined_read_bytes());
    return shard.chosen.empty() ? nullptr : std::make_shared<ShardInput>(std::move(shard));
  }

  void open_sealed_file(ShardInput& shard, store::ReadHints hints) const {
    const SealedPart& part = *shard.sealed;
    const auto open = [&](bool bulk) {
      hints.bulk = bulk;
      return open_recorded_sealed(context_, stored_, part, hints);
    };
    if (part.size_bytes % limits::page_bytes != 0) shard.tail = open(false);
    shard.file = shard.tail && shard.table.blocks.size() == 1 ? shard.tail : open(true);
  }

  // Returns a "replaced" fault instead of `fault` if a later save or a deletion explains it. On a
  // network mount, reading a file that another machine has removed can fail with any code or end
  // early. A later save also puts its sealed files at the same paths.
  [[nodiscard]] Fault unless_replaced(Fault fault, std::size_t shard) const {
    try {
      if (fault.kind == ErrorKind::io || fault.bytes_done ||
          stored_.manifest.shards[shard].sealed) {
        check_not_replaced(context_, stored_);
      }
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::incomplete) return error.fault();
    }
    return fault;
  }

  void report(const Error& error, const Extent& lost) {
    Fault fault = unless_replaced(error.fault(), lost.shard);
    const std::lock_guard lock(fault_mutex_);
    extent_index_.name_affected(lost, fault);
    const std::optional<SealedPart>& part = stored_.manifest.shards[lost.shard].sealed;
    // An empty sealed file has no extent, so the index cannot name it.
    if (part && part->file_bytes == 0) fault.files.push_back(part->path);
    if (!plan_.verifying) return group_.fail(std::move(fault));
    const bool replaced = fault.kind == ErrorKind::incomplete;
    faults_.push_back({lost.shard, std::move(fault), loses_bytes(error) && !replaced});
  }

  aio::Context& context_;
  const store::Stored& stored_;
  const ReadPlan& plan_;
  std::unique_ptr<store::Store> store_;
  bool others_read_ = context_.options().shared_reads || aio::local_ranks().on_machine > 1;
  aio::WorkerGroup group_;

  std::mutex shard_mutex_;
  std::size_t next_job_ = 0;
  std::shared_ptr<ShardInput> current_;

  std::mutex fault_mutex_;
  ExtentIndex extent_index_;
  std::vector<ShardFault> faults_;
};

} // namespace

bool loses_bytes(const Error& error) {
  return error.kind() == ErrorKind::damaged ||
         dynamic_cast<const store::Unreadable*>(&error) != nullptr;
}

Fault damage_in(const aio::Path& path, std::string cause) {
  return {.kind = ErrorKind::damaged,
          .cause = std::move(cause),
          .operation = "check",
          .path = to_utf8(path),
          .advice = std::string(store::damage_advice)};
}

void check_not_replaced(aio::Context& context, const store::Stored& stored) {
  if (stored.stamp.empty() || store::read_stamp(context, stored.directory) == stored.stamp) return;
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = "the checkpoint was replaced or removed while it was being read",
                    .operation = "check",
                    .path = to_utf8(stored.directory),
                    .advice = "Open it again"});
}

std::shared_ptr<store::Object> open_recorded(aio::Context& context, const store::Stored& stored,
                                             const std::string& name, std::uint64_t size_bytes,
                                             store::ReadHints hints) {
  const store::Place path = stored.directory / name;
  return as_recorded(context, stored, store::open_object(context, path, hints), path,
                     name.ends_with(".shard") ? "shard" : "parity file", size_bytes);
}

std::vector<ShardFault> read_shards(aio::Context& context, const store::Stored& stored,
                                    const ReadPlan& plan) {
  return ShardReader(context, stored, plan).run();
}

std::shared_ptr<store::Object> open_recorded_sealed(aio::Context& context,
                                                    const store::Stored& stored,
                                                    const SealedPart& part,
                                                    store::ReadHints hints) {
  return as_recorded(context, stored, store::open_sealed(context, stored.directory, part, hints),
                     store::sealed_path(stored.directory, part), "sealed file", part.file_bytes);
}

format::BlockTable read_table(aio::Context& context, const store::Stored& stored,
                              std::size_t shard) {
  const ShardInfo& info = stored.manifest.shards[shard];
  return load_table(
      *open_recorded(context, stored, info.name, format::shard_file_bytes(info), {.bulk = true}),
      info);
}

} // namespace dscheckpoint::checkpoint
