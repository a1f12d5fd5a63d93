#include "checkpoint/copy/checkpoint_copy.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/object_copy.hpp"
#include "checkpoint/copy/shared_copy.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/write/writer.hpp"
#include "format/sealed.hpp"
#include "store/sealed.hpp"

namespace dscheckpoint::checkpoint {
namespace {

class CheckpointCopy {
public:
  CheckpointCopy(aio::Context& context, const store::Stored& source, const store::Place& directory,
                 const CopyOptions& options, CallId call)
      : context_(context), source_(source), directory_(directory), options_(options),
        call_(resuming(std::move(call))), place_(store::open(context, directory)),
        transaction_(store::commits(context, directory)->begin(call_, options.overwrite)),
        objects_(context, source, directory, *transaction_, options.verify) {}

  SaveResult run(const std::function<void()>& before_commit) {
    for (const SealedPart& file : format::sealed_files(source_.manifest)) {
      transaction_->check_sealed_path(file.path, options_.overwrite);
    }
    Written written{source_.manifest};
    try {
      copy_objects();
    } catch (const Error& error) {
      if (is_passing(error)) keep_for_later();
      if (error.kind() == ErrorKind::damaged) check_not_replaced(context_, source_);
      throw;
    } catch (...) { // a callback has thrown to cancel the copy
      keep_for_later();
      throw;
    }
    written.reused_bytes = objects_.reused_bytes();
    const std::string& id = written.manifest.id = transaction_->id();
    for (ShardInfo& shard : written.manifest.shards) {
      shard.name = name_in_copy(id, shard.name);
      if (shard.sealed) shard.sealed->name = name_in_copy(id, shard.sealed->name);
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
  // Whether the copied objects should stay for a retry. After an I/O error in a folder they should
  // not, because the disk may be full.
  static bool is_passing(const Error& error) {
    return error.kind() == ErrorKind::interrupted ||
           (error.kind() == ErrorKind::io &&
            !store::Place(from_utf8(error.fault().path)).is_local());
  }

  void keep_for_later() {
    if (objects_.done_bytes() > 0) transaction_->hand_over();
  }

  void copy_objects() {
    const auto copy_if = [&](const std::function<bool(std::uint32_t rank)>& is_wanted) {
      for (std::size_t index = 0; index < source_.manifest.shards.size(); ++index) {
        const std::string& shard = source_.manifest.shards[index].name;
        if (is_wanted(format::saving_rank(shard, call_.size))) objects_.copy_shard(index);
      }
    };
    objects_.find_leftovers();
    const std::set<std::uint32_t> helpers = lead_shared_copy(
        context_, call_, {source_, directory_, transaction_->id(), options_.verify},
        [&] { copy_if([](std::uint32_t rank) { return rank == 0; }); });
    copy_if([&](std::uint32_t rank) { return rank != 0 && !helpers.contains(rank); });
  }

  static CallId resuming(CallId call) {
    call.resumes = true;
    return call;
  }

  aio::Context& context_;
  const store::Stored& source_;
  const store::Place& directory_;
  const CopyOptions& options_;
  CallId call_;
  std::unique_ptr<store::Store> place_;
  std::unique_ptr<store::Transaction> transaction_;
  ObjectCopy objects_;
};

} // namespace

void copy_checkpoint(aio::Context& context, const store::Stored& source,
                     const store::Place& directory, const CopyOptions& options, CopyResult& result,
                     const std::function<void()>& before_commit,
                     const std::optional<CallId>& call) {
  if (format::is_in_place(source.manifest)) {
    refuse("{} is a seal; copy it together with its files, as with cp -r",
           to_utf8(source.directory));
  }
  context.privacy().start_over();
  store::add_source(context, source.directory, source.manifest);
  const SaveResult saved =
      CheckpointCopy(context, source, directory, options, call.value_or(CallId(nullptr, {})))
          .run(before_commit);
  ++result.copied_count;
  result.stored_bytes += saved.stored_bytes;
  result.reused_bytes += saved.reused_bytes;
}

} // namespace dscheckpoint::checkpoint
