#include "store/file/transaction.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/stored.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::checkpoint {
namespace {

[[noreturn]] void refuse_taken(const aio::Path& path, std::string cause, std::string advice) {
  throw Error(Fault{.kind = ErrorKind::exists,
                    .cause = std::move(cause),
                    .operation = "save",
                    .path = to_utf8(path),
                    .advice = std::move(advice)});
}

} // namespace

Transaction::Transaction(aio::Context& context, const aio::Path& directory, bool overwrite)
    : context_(context), directory_(directory), overwrite_(overwrite) {
  begin();
}

Transaction::Transaction(aio::Context& context, const CallId& turn, bool overwrite)
    : context_(context), directory_(turn.directory), overwrite_(overwrite), call_(turn) {
  begin();
}

Transaction::Transaction(aio::Context& context, const CallId& turn, std::string id)
    : context_(context), directory_(turn.directory), call_(turn), id_(std::move(id)) {}

void Transaction::begin() {
  new_directories_.emplace(context_, directory_);
  check_destination();
  try {
    constexpr unsigned most_tries = 8;
    for (unsigned tries = 1; !place_marker(); ++tries) {
      if (tries == most_tries) {
        fail(ErrorKind::io,
             text("another process keeps removing this save's files from {}", to_utf8(directory_)));
      }
    }
    clear_abandoned(context_, directory_, id_, call_ ? Spared{call_->job_id} : Spared{});
  } catch (...) {
    remove_files();
    throw;
  }
}

Transaction::~Transaction() {
  if (keep_files_) return;
  call_ && call_->rank == 0 ? remove_for_all() : remove_files();
}

void Transaction::check_destination() {
  if (!read_seal(context_, directory_)) return;
  if (!has_own_manifest(context_, directory_)) {
    refuse_taken(manifest_path(directory_), "it exists and belongs to no checkpoint",
                 "Choose another path, or move that file away");
  }
  if (!overwrite_) {
    refuse_taken(directory_, "a checkpoint already exists there",
                 "Choose another path, or ask to overwrite it");
  }
  vouched_ = vouched_by_manifest(context_, directory_);
}

// The marker gets its name by a rename, which shows before any data is written that the commit's
// rename can work. Returns false if another save took it for abandoned before it was locked.
bool Transaction::place_marker() {
  remove_files();
  id_ = new_id();
  const aio::Path starting = directory_ / format::marker_name(id_, format::Role::starting);
  lock_ = aio::File::open_if_present(context_, starting, aio::Access::create);
  if (!lock_) { // the folder, still empty, was taken for an abandoned save's
    aio::make_directory(context_, directory_);
    return false;
  }
  has_marker_ = true;
  marker_ = directory_ / format::marker_name(id_, format::Role::pending);
  const aio::Status locked = lock_->try_lock();
  if (locked.cause == aio::Cause::locked) return false;
  if (!locked.ok()) {
    context_.note_fallback(text("file locks are unavailable ({}); the files of a killed save "
                                "cannot be told from those of a running one",
                                aio::reason(locked)));
  }
  const aio::Status renamed = aio::rename_path(context_, starting, marker_, overwrite_);
  if (renamed.ok() || aio::status_if_present(context_, marker_)) {
    lock_->note_renamed(marker_);
    return true;
  }
  if (renamed.cause == aio::Cause::not_found) return false;
  throw Error(aio::os_fault(renamed, starting));
}

aio::Path Transaction::claim_shard(std::uint64_t number) {
  return claim(format::shard_name(id_, call_ ? number * call_->size + call_->rank : number));
}

bool Transaction::is_in_lane(std::string_view shard_name) const {
  return !call_ || format::shard_number(shard_name).value_or(0) % call_->size == call_->rank;
}

aio::Path Transaction::claim(std::string_view name) {
  const std::lock_guard lock(mutex_);
  return shards_.emplace_back(directory_ / name);
}

void Transaction::fail_fenced() const {
  throw Error(Fault{.kind = ErrorKind::io,
                    .cause = "this save's marker is gone: another process took the save for "
                             "abandoned, or removed the folder",
                    .operation = "open",
                    .path = to_utf8(marker_),
                    .advice = "Do not save to one path from two machines at once; save again"});
}

// Locks are mandatory on SMB, so only the descriptor that holds the lock may touch the marker.
void Transaction::stage(std::string_view manifest, bool read_back) {
  aio::sync_directory(context_, directory_);
  if (!aio::status_if_present(context_, marker_)) fail_fenced();
  lock_->write(0, bytes_of(manifest));
  lock_->sync();
  if (read_back) {
    lock_->drop_cache();
    if (lock_->read_text(0, manifest.size()) != manifest) {
      fail(ErrorKind::damaged, text("{} does not read back as it was written", to_utf8(marker_)));
    }
  }
  lock_->flush();
  seal_ = manifest.substr(0, format::manifest_seal_bytes);
}

// After a rename that reported failure, and that may have happened all the same.
bool Transaction::is_committed() {
  try {
    if (read_seal(context_, directory_) == seal_) return true;
    // If it happened and a later save has replaced it since, that one may not be durable yet.
    keep_files_ = !aio::status_if_present(context_, marker_) &&
                  !aio::status_if_present(
                      context_, directory_ / format::marker_name(id_, format::Role::dead));
  } catch (const Error&) {
    keep_files_ = true; // there is no telling
  }
  return false;
}

void Transaction::commit() {
  const aio::Path manifest = manifest_path(directory_);
  const aio::Status renamed = aio::rename_path(context_, marker_, manifest, overwrite_);
  lock_.reset(); // a mandatory lock would keep readers out of the manifest
  if (!renamed.ok() && !is_committed()) {
    if (renamed.cause != aio::Cause::exists) aio::check(renamed, marker_);
    refuse_taken(directory_, "another save has just put a checkpoint there",
                 "Choose another path, or ask to overwrite it");
  }
  keep_files_ = true;
  amending(
      [&] {
        aio::sync_directory(context_, directory_);
        new_directories_->sync_parents();
      },
      [](Fault& fault) {
        fault.advice = "The new checkpoint is whole, but may not survive a power cut. Save again";
      });
  new_directories_->keep();
  // Every rank has come to this rendezvous, so none needs the job's earlier ones.
  clear_abandoned(context_, directory_, id_,
                  call_ ? Spared{call_->job_id, call_->serial} : Spared{});
  if (overwrite_) clear_replaced(context_, directory_, id_, seal_, vouched_);
}

// The marker goes last: while it is there, the next save knows that the rest is abandoned.
void Transaction::remove_files() noexcept {
  bool all_gone = true;
  for (const aio::Path& shard : shards_) all_gone = aio::discard_file(context_, shard) && all_gone;
  lock_.reset();
  if (!std::exchange(has_marker_, false) || !all_gone) return;
  aio::discard_file(context_, directory_ / format::marker_name(id_, format::Role::starting));
  aio::discard_file(context_, marker_);
}

// Other ranks may still be writing, and shards without a marker would pass for committed ones.
void Transaction::remove_for_all() noexcept {
  tidying(context_, [&] {
    const aio::Path dead = directory_ / format::marker_name(id_, format::Role::dead);
    const aio::Status renamed = aio::rename_path(context_, marker_, dead, true);
    if (renamed.cause != aio::Cause::not_found) aio::check(renamed, marker_);
    const SaveFiles files = list_saves(context_, directory_)[id_];
    for (const std::string& name : files.shards) aio::discard_file(context_, directory_ / name);
  });
}

} // namespace dscheckpoint::checkpoint
