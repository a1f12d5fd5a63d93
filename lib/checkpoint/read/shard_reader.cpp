#include "checkpoint/read/shard_reader.hpp"

#include "aio/local_ranks.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/extent_index.hpp"
#include "checkpoint/read/pipeline.hpp"
#include "format/checksum.hpp"
#include "format/sealed.hpp"
#include "store/sealed.hpp"

#include <algorithm>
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

// What an operation remembers of the shards that it has loaded from, by their paths. Objects in a
// bucket stay open, since they hold no descriptor and their opening costs a request.
class KnownShards {
public:
  struct Entry {
    Checksum table_checksum;
    std::shared_ptr<const format::BlockTable> table;
    std::shared_ptr<store::Object> object;
  };

  Entry find(const store::Place& path, const ShardInfo& shard) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(path);
    const bool is_known =
        found != entries_.end() && found->second.table_checksum == shard.table_checksum;
    return is_known ? found->second : Entry{shard.table_checksum};
  }

  void add(const store::Place& path, Entry entry) {
    if (path.is_local()) entry.object = nullptr;
    const std::lock_guard lock(mutex_);
    entries_[path] = std::move(entry);
  }

private:
  std::mutex mutex_;
  std::map<aio::Path, Entry> entries_;
};

class ShardReader {
public:
  ShardReader(aio::Context& context, const store::Stored& stored, const ReadPlan& plan)
      : context_(context), stored_(stored), plan_(plan),
        store_(store::open(context, stored.directory)),
        group_(context, plan.phase, plan.total_bytes), extent_index_(stored.manifest) {}

  std::vector<ShardFault> run() {
    Pass pass{plan_.jobs.size(), std::bind_front(&ShardReader::open, this)};
    for (std::size_t i = 1; i < plan_.jobs.size(); ++i) {
      pass.later_read_count += stored_.manifest.shards[plan_.jobs[i].first].block_count;
    }
    const auto name_indexed = [&](Fault& fault) {
      const auto lost = losses_.find({fault.path, fault.offset});
      if (lost != losses_.end()) extent_index_.name_indexed(context_, stored_, lost->second, fault);
    };
    amending([&] { run_pass(context_, *store_, group_, pass); }, name_indexed);
    for (ShardFault& found : faults_) name_indexed(found.fault);
    std::ranges::stable_sort(faults_, {}, [](const ShardFault& found) {
      return std::tie(found.fault.path, found.fault.offset);
    });
    return std::move(faults_);
  }

private:
  struct ShardInput final : Input {
    ShardInput(ShardReader& owner, std::size_t shard, ShardJob& shard_job)
        : reader(owner), index(shard), job(shard_job) {}

    [[nodiscard]] const format::BlockEntry& block_at(std::size_t place) const {
      return table->blocks[chosen[order[place]]];
    }
    [[nodiscard]] std::uint64_t offset_of(const format::BlockEntry& block) const {
      return sealed != nullptr ? sealed->offset + block.stream_offset : block.file_offset;
    }

    // Neighbouring blocks share a read of up to `joined_bytes`.
    void plan_reads(std::size_t joined_bytes) {
      order.resize(chosen.size());
      std::iota(order.begin(), order.end(), 0);
      if (joined_bytes > 0) {
        std::ranges::sort(order, {}, [&](std::size_t position) {
          return table->blocks[chosen[position]].file_offset;
        });
      }
      for (std::size_t place = 0; place < order.size(); ++place) {
        const format::BlockEntry& block = block_at(place);
        content_bytes = std::max<std::size_t>(content_bytes, block.decoded_bytes);
        const bool is_tail = tail && block.stored_bytes % limits::page_bytes != 0;
        const std::size_t size = is_tail ? block.stored_bytes : round_up(block.stored_bytes);
        if (!reads.empty() && !is_tail && reads.back().size_bytes + size <= joined_bytes &&
            reads.back().offset + reads.back().size_bytes == offset_of(block)) {
          reads.back().size_bytes += size;
          continue;
        }
        reads.push_back({is_tail ? tail : file, offset_of(block), size});
        first_places.push_back(place);
      }
      first_places.push_back(order.size());
    }

    void take(std::size_t read, const store::Channel::Outcome& outcome,
              BlockChecker& checker) override {
      std::span rest(outcome.bytes.data(), round_up(outcome.bytes.size()));
      std::ranges::fill(rest.subspan(outcome.bytes.size()), std::byte{0});
      for (std::size_t place = first_places[read]; place < first_places[read + 1]; ++place) {
        const std::span stored = rest.first(round_up(block_at(place).stored_bytes));
        rest = rest.subspan(stored.size());
        take_block(place, outcome, stored, checker);
      }
    }

    void take_block(std::size_t place, const store::Channel::Outcome& outcome,
                    std::span<const std::byte> stored, BlockChecker& checker) {
      const format::BlockEntry& block = block_at(place);
      // A block's checksum includes its padding, for which a target has no room.
      const bool may_decode_in_place = block.codec != format::Codec::raw && !outcome.fault &&
                                       block.decoded_bytes % limits::page_bytes == 0;
      const std::span lent =
          may_decode_in_place ? job.lend(order[place], block) : std::span<std::byte>();
      std::span<const std::byte> content;
      try {
        if (outcome.fault && outcome.unreadable) throw store::Unreadable(*outcome.fault);
        if (outcome.fault) throw Error(*outcome.fault);
        content = checking(file->path(), offset_of(block),
                           sealed != nullptr ? block.stored_bytes : stored.size(),
                           [&] { return checker.open(block, stored, lent); });
      } catch (const Error& error) {
        return reader.report(error, {index, block.stream_offset, block.decoded_bytes});
      }
      if (!reader.group_.stopping()) reader.group_.advance(job.take(order[place], block, content));
    }

    ShardReader& reader;
    std::size_t index;
    ShardJob& job;
    std::shared_ptr<store::Object> file; // holds the blocks: the shard or its sealed file
    const SealedPart* sealed = nullptr;
    std::shared_ptr<store::Object> tail; // the sealed file, for a last block that ends mid-page
    std::shared_ptr<const format::BlockTable> table;
    std::vector<std::size_t> chosen;
    std::vector<std::size_t> order;        // positions in `chosen`, in the order of reading
    std::vector<std::size_t> first_places; // in `order`, of each read, and then the end
  };

  std::shared_ptr<Input> open(std::size_t job_index) {
    const auto [index, job] = plan_.jobs[job_index];
    try {
      return prepare(index, *job);
    } catch (const Error& error) {
      report(error, {index, 0, limits::max_total_bytes});
      return nullptr;
    }
  }

  std::shared_ptr<ShardInput> prepare(std::size_t index, ShardJob& job) {
    const ShardInfo& info = stored_.manifest.shards[index];
    const store::ReadHints hints{.bulk = true,
                                 .from_storage = plan_.verifying,
                                 .shared = others_read_ && job.takes_much_of(info.size_bytes)};
    const auto shard = std::make_shared<ShardInput>(*this, index, job);
    open_table(*shard, info, hints);
    shard->chosen = parsing(shard->file->path(), store::damage_advice,
                            [&] { return job.choose(*shard->table); });
    if (info.sealed) open_sealed_file(*shard, *info.sealed, hints);
    shard->plan_reads(store_->joined_read_bytes());
    return shard;
  }

  void open_table(ShardInput& shard, const ShardInfo& info, store::ReadHints hints) {
    const store::Place path = stored_.directory / info.name;
    auto& known_shards = context_.kept<KnownShards>("shards");
    KnownShards::Entry known;
    if (!plan_.verifying) known = known_shards.find(path, info);
    if (!known.object) {
      known.object =
          open_recorded(context_, stored_, info.name, format::shard_file_bytes(info), hints);
    }
    if (!known.table) {
      known.table = std::make_shared<format::BlockTable>(load_table(*known.object, info));
    }
    shard.file = known.object;
    shard.table = known.table;
    if (!plan_.verifying) return known_shards.add(path, std::move(known));
    try {
      check_header(*shard.file, *shard.table);
    } catch (const Error& error) {
      report(error, {shard.index, 0, 0});
    }
  }

  void open_sealed_file(ShardInput& shard, const SealedPart& part, store::ReadHints hints) const {
    const auto open = [&](bool bulk) {
      hints.bulk = bulk;
      return open_recorded_sealed(context_, stored_, part, hints);
    };
    shard.sealed = &part;
    if (part.size_bytes % limits::page_bytes != 0) shard.tail = open(false);
    shard.file = shard.tail && shard.table->blocks.size() == 1 ? shard.tail : open(true);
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
    if (plan_.names_indexed && !stored_.manifest.index.tilings.empty()) {
      losses_[{fault.path, fault.offset}] = lost;
    }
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

  std::mutex fault_mutex_;
  ExtentIndex extent_index_;
  std::vector<ShardFault> faults_;
  // What each fault has lost, by its path and offset. The workers cannot read the index meanwhile.
  std::map<std::pair<std::string, std::optional<std::uint64_t>>, Extent> losses_;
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
