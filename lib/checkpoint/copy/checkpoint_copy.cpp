#include "checkpoint/copy/checkpoint_copy.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/checked_object.hpp"
#include "checkpoint/read/extent_index.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/write/sealed_output.hpp"
#include "checkpoint/write/writer.hpp"
#include "format/parity.hpp"
#include "format/sealed.hpp"
#include "store/saves.hpp"
#include "store/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

store::ReadHints hints_for(const CheckedObject& object) {
  return {.bulk = object.size_bytes % limits::page_bytes == 0, .from_storage = true};
}

class CheckpointCopy {
public:
  CheckpointCopy(aio::Context& context, const store::Stored& source, const store::Place& directory,
                 const CopyOptions& options)
      : context_(context), source_(source), directory_(directory), options_(options),
        place_(store::open(context, directory)),
        transaction_(store::commits(context, directory)->begin(call_, options.overwrite)) {
    for (const ShardInfo& shard : source.manifest.shards) {
      progress_.bytes_total += format::stored_bytes(shard);
    }
  }

  SaveResult run(const std::function<void()>& before_commit) {
    for (const SealedPart& file : format::sealed_files(source_.manifest)) {
      transaction_->check_sealed_path(file.path, options_.overwrite);
    }
    Written written{source_.manifest};
    try {
      written.reused_bytes = copy_objects();
    } catch (const Error& error) {
      if (is_passing(error)) keep_for_later();
      if (error.kind() == ErrorKind::damaged) check_not_replaced(context_, source_);
      throw;
    } catch (...) { // a callback has thrown to cancel the copy
      keep_for_later();
      throw;
    }
    written.manifest.id = transaction_->id();
    for (ShardInfo& shard : written.manifest.shards) {
      shard.name = new_name(shard.name);
      if (shard.sealed) shard.sealed->name = new_name(shard.sealed->name);
    }
    const SaveOptions settings{.verify = options_.verify,
                               .parity = source_.manifest.has_spare ? 1.0 : 0.0};
    SaveResult result =
        stage(context_, {directory_, *place_, *transaction_, call_}, written, settings);
    if (before_commit) before_commit();
    transaction_->commit(options_.overwrite);
    return result;
  }

private:
  [[nodiscard]] std::string new_name(const std::string& name) const {
    return transaction_->id() + name.substr(format::id_digits);
  }

  // Whether the copied objects should stay for a retry. After an I/O error in a folder they should
  // not, because the disk may be full.
  static bool is_passing(const Error& error) {
    return error.kind() == ErrorKind::interrupted ||
           (error.kind() == ErrorKind::io &&
            !store::Place(from_utf8(error.fault().path)).is_local());
  }

  void keep_for_later() {
    if (progress_.bytes_done > 0) transaction_->hand_over();
  }

  // Returns the number of bytes that were reused and not transferred.
  std::uint64_t copy_objects() {
    for (const auto& save : store::list_saves(context_, directory_)) {
      for (const std::string& name : save.second.shards) {
        found_.emplace(name.substr(format::id_digits), name);
      }
    }
    std::uint64_t reused_bytes = 0;
    for (std::size_t index = 0; index < source_.manifest.shards.size(); ++index) {
      amending(
          [&] {
            for (const CheckedObject& object : objects_of_shard(context_, source_, index)) {
              reuse(object) ? void(reused_bytes += object.size_bytes) : transfer(object);
              progress_.bytes_done += object.size_bytes;
            }
          },
          [&](Fault& fault) {
            if (fault.kind != ErrorKind::io) return;
            ExtentIndex(source_.manifest).name_affected({index, 0, limits::max_total_bytes}, fault);
          });
    }
    return reused_bytes;
  }

  void check(const CheckedObject& object, const std::string& name) {
    const std::shared_ptr<store::Object> file = place_->open(name, hints_for(object));
    if (!file) throw Error(damage_in(directory_ / name, "it has just been removed"));
    read_checked(context_, object, *file, progress_,
                 [](std::uint64_t /*offset*/, auto /*bytes*/) {});
  }

  bool reuse(const CheckedObject& object) {
    const auto [first, last] = found_.equal_range(object.name.substr(format::id_digits));
    const std::string name = new_name(object.name);
    return std::any_of(first, last, [&](const auto& candidate) {
      const auto status = place_->status(candidate.second);
      if (!status || !status->regular || status->size_bytes != object.size_bytes) return false;
      try {
        store::commits(context_, directory_)->check_clonable(candidate.second);
        check(object, candidate.second);
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::io || error.kind() == ErrorKind::interrupted) throw;
        return false;
      }
      return transaction_->clone(directory_ / candidate.second, name);
    });
  }

  void transfer(const CheckedObject& object) {
    const std::shared_ptr<store::Object> from =
        object.sealed != nullptr
            ? open_recorded_sealed(context_, source_, *object.sealed, hints_for(object))
            : open_recorded(context_, source_, object.name, object.size_bytes, hints_for(object));
    SealedOutput out(context_, *transaction_, new_name(object.name), object.size_bytes,
                     {.bulk = true, .most_bytes = object.size_bytes, .exact = true, .depth = 32});
    read_checked(context_, object, *from, progress_, std::bind_front(&SealedOutput::add, &out));
    out.finish_part(object.size_bytes);
    if (options_.verify) check(object, out.name());
  }

  aio::Context& context_;
  const store::Stored& source_;
  const store::Place& directory_;
  const CopyOptions& options_;
  store::Call call_{.resumes = true};
  std::unique_ptr<store::Store> place_;
  std::unique_ptr<store::Transaction> transaction_;
  Progress progress_{"copy"};
  std::multimap<std::string, std::string> found_; // earlier saves' objects, by name without the ID
};

} // namespace

void copy_checkpoint(aio::Context& context, const store::Stored& source,
                     const store::Place& directory, const CopyOptions& options, CopyResult& result,
                     const std::function<void()>& before_commit) {
  if (format::is_in_place(source.manifest)) {
    refuse("{} is a seal; copy it together with its files, as with cp -r",
           to_utf8(source.directory));
  }
  context.privacy().start_over();
  store::add_source(context, source.directory, source.manifest);
  const SaveResult saved = CheckpointCopy(context, source, directory, options).run(before_commit);
  ++result.copied_count;
  result.stored_bytes += saved.stored_bytes;
  result.reused_bytes += saved.reused_bytes;
}

} // namespace dscheckpoint::checkpoint
