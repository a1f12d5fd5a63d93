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

// A shard being read. It lasts, with its file, until the last of its blocks has been handled.
struct ShardInput {
  std::size_t index;
  ShardJob* job;
  std::shared_ptr<store::Object> file; // that holds its blocks
  const SealedPart* sealed;
  std::shared_ptr<store::Object> tail; // a sealed file again, for an end that is no whole page
  format::BlockTable table;
  std::vector<std::size_t> chosen;
  std::size_t largest_bytes = 0;
  std::size_t next_position = 0;

  [[nodiscard]] std::uint64_t offset_of(const format::BlockEntry& block) const {
    return sealed != nullptr ? sealed->offset + block.stream_offset : block.file_offset;
  }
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
      buffer_bytes = current_->largest_bytes;
      for (const format::BlockEntry& block : current_->table.blocks) {
        buffer_bytes = std::max<std::size_t>(buffer_bytes, block.decoded_bytes);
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
    std::size_t position;
  };

  void work(std::uint64_t block_count, unsigned workers) {
    format::BlockOpener opener;
    std::unique_ptr<store::Channel> channel;
    std::size_t buffer_bytes = 0;
    std::size_t last_shard = SIZE_MAX;
    while (const std::optional<Claim> claim = next_block()) {
      const ShardInput& shard = *claim->shard;
      if (shard.largest_bytes > buffer_bytes) {
        if (channel) channel->drain();
        buffer_bytes = shard.largest_bytes;
        const auto staffing = context_.staffing(block_count, buffer_bytes);
        const unsigned depth = staffing.read_depth * std::min(staffing.workers, workers) / workers;
        channel = store_->make_channel(std::max(depth, 1U), buffer_bytes);
      }
      if (std::exchange(last_shard, shard.index) != shard.index) channel->limit_open_objects();
      const format::BlockEntry& block = shard.table.blocks[shard.chosen[claim->position]];
      const std::span buffer = channel->acquire().first(round_up(block.stored_bytes));
      if (shard.tail && block.stored_bytes < buffer.size()) {
        block_read(opener, *claim, block, read_tail(shard, block, buffer));
        continue;
      }
      channel->read(
          shard.file, shard.offset_of(block), buffer,
          [this, &opener, &block, claim = *claim](const store::Channel::Outcome& outcome) {
            block_read(opener, claim, block, outcome);
          });
      channel->acquire(); // wait here, so that no claimed block lies idle meanwhile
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

  void block_read(format::BlockOpener& opener, const Claim& claim, const format::BlockEntry& block,
                  const store::Channel::Outcome& outcome) {
    const ShardInput& shard = *claim.shard;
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
    if (!group_.stopping()) group_.advance(shard.job->take(claim.position, block, content));
  }

  std::optional<Claim> next_block() {
    const std::lock_guard lock(shard_mutex_);
    if (group_.stopping() || (!current_ && !open_next())) return std::nullopt;
    Claim claim{current_, current_->next_position++};
    if (current_->next_position == current_->chosen.size()) current_.reset();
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
    for (const std::size_t block : shard.chosen) {
      shard.largest_bytes =
          std::max(shard.largest_bytes, round_up(shard.table.blocks[block].stored_bytes));
    }
    return shard.chosen.empty() ? nullptr : std::make_shared<ShardInput>(std::move(shard));
  }

  void open_sealed_file(ShardInput& shard, store::ReadHints hints) const {
    const SealedPart& part = *shard.sealed;
    const auto open = [&](bool bulk) {
      hints.bulk = bulk;
      return as_recorded(
          context_, stored_, store::open_sealed(context_, stored_.directory, part, hints),
          store::sealed_path(stored_.directory, part), "sealed file", part.file_bytes);
    };
    if (part.size_bytes % limits::page_bytes != 0) shard.tail = open(false);
    shard.file = shard.tail && shard.table.blocks.size() == 1 ? shard.tail : open(true);
  }

  // Network mounts fail the reads of a file that another machine has removed, with any code. And a
  // later save puts its sealed files at the same paths.
  [[nodiscard]] Fault unless_replaced(Fault fault, std::size_t shard) const {
    try {
      if (fault.kind == ErrorKind::io || stored_.manifest.shards[shard].sealed)
        check_not_replaced(context_, stored_);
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
    if (part && part->file_bytes == 0) fault.files.push_back(part->path); // it has no extent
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
  if (stored.seal.empty() || store::read_seal(context, stored.directory) == stored.seal) return;
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = "the checkpoint was replaced or removed while it was being read",
                    .operation = "check",
                    .path = to_utf8(stored.directory),
                    .advice = "Open it again"});
}

std::shared_ptr<store::Object> open_recorded(aio::Context& context, const store::Stored& stored,
                                             const std::string& name, std::uint64_t size_bytes,
                                             store::ReadHints hints) {
  const aio::Path path = stored.directory / name;
  return as_recorded(context, stored, store::open_object(context, path, hints), path,
                     name.ends_with(".shard") ? "shard" : "parity file", size_bytes);
}

std::vector<ShardFault> read_shards(aio::Context& context, const store::Stored& stored,
                                    const ReadPlan& plan) {
  return ShardReader(context, stored, plan).run();
}

format::BlockTable read_table(aio::Context& context, const store::Stored& stored,
                              std::size_t shard) {
  const ShardInfo& info = stored.manifest.shards[shard];
  return load_table(
      *open_recorded(context, stored, info.name, format::shard_file_bytes(info), {.bulk = true}),
      info);
}

} // namespace dscheckpoint::checkpoint
