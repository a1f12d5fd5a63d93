#include "store/file/file_transaction.hpp"

#include "aio/side_by_side.hpp"
#include "base/failure.hpp"
#include "format/manifest.hpp"
#include "format/sealed.hpp"
#include "store/file/clearing.hpp"
#include "store/file/file_object.hpp"
#include "store/rival_weights.hpp"
#include "store/sealed.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::store {
namespace {

using format::Role;

[[noreturn]] void refuse_taken(const Path& path, std::string cause, std::string advice) {
  throw Error(Fault{.kind = ErrorKind::exists,
                    .cause = std::move(cause),
                    .operation = "save",
                    .path = to_utf8(path),
                    .advice = std::move(advice)});
}

const Path& as_destination(aio::Context& context, const Place& directory) {
  context.privacy().set_destination(directory);
  return directory;
}

// Looks at the ACL only of a file whose mode keeps somebody out, which saves a request per shard.
void keep_as_private_as(aio::Context& context, const Place& directory, const SaveFiles& files) {
  aio::side_by_side(files.shards.size(), [&](std::size_t index) {
    const Path file = directory / files.shards[index];
    const auto status = aio::status_if_present(context, file);
    if (status && !status->world_readable) context.privacy().add_replaced(file);
  });
}

// A sealed file is written at the top of the checkpoint, outside any private subfolder of its path.
void add_replaced_sealed_file(aio::Context& context, const Place& directory,
                              std::string_view path) {
  for (std::size_t end = 0; end != path.npos;) {
    end = path.find('/', end + 1);
    context.privacy().add_replaced(directory / from_utf8(path.substr(0, end)));
  }
}

void advise_repair(Fault& fault) {
  fault.advice = "The checkpoint there is whole, but other programs may not find its sealed files. "
                 "Run `dscheckpoint repair` on it";
}

} // namespace

FileTransaction::FileTransaction(aio::Context& context, Place directory, Call call, bool overwrite)
    : context_(context), directory_(std::move(directory)), call_(std::move(call)),
      new_directories_(std::in_place, context, as_destination(context, directory_)),
      volume_(aio::volume_status(context, directory_)) {
  check_destination(overwrite);
  // A checkpoint may be saved under a name such as pytorch_model.bin.
  check_no_rival_weights(context, aio::parent_directory(directory_),
                         {to_utf8(directory_.filename())}, "save", {});
  try {
    place_marker(overwrite);
    id_ = lease_.id();
    if (!call_.resumes) clear_abandoned(context_, directory_, id_, {call_.job_id});
  } catch (...) {
    remove_files();
    throw;
  }
}

FileTransaction::FileTransaction(aio::Context& context, Place directory, Call call, std::string id)
    : context_(context), directory_(std::move(directory)), call_(std::move(call)),
      volume_(aio::volume_status(context, directory_)), id_(std::move(id)) {
  // Rank 0 has created its marker within the limit of its sources and of what the save replaces.
  context.privacy().set_destination(directory_);
  context.privacy().add_replaced(directory_ / format::marker_name(id_, Role::pending));
}

FileTransaction::~FileTransaction() {
  if (keep_files_) return;
  call_.size > 1 && call_.rank == 0 ? remove_for_all() : remove_files();
}

Path FileTransaction::marker(format::Role role) const {
  return directory_ / format::marker_name(lease_.id(), role);
}

void FileTransaction::check_destination(bool overwrite) {
  if (!read_stamp(context_, directory_)) return;
  if (!has_own_manifest(context_, directory_)) {
    refuse_taken(manifest_path(directory_), "it exists and belongs to no checkpoint",
                 "Choose another path, or move that file away");
  }
  if (!overwrite) {
    refuse_taken(directory_, "a checkpoint already exists there",
                 "Choose another path, or ask to overwrite it");
  }
  vouched_ = vouched_by_manifest(context_, directory_);
  context_.privacy().add_replaced(manifest_path(directory_));
  for (const auto& [id, files] : list_saves(context_, directory_)) {
    if (!files.has_marker()) keep_as_private_as(context_, directory_, files);
  }
  if (const std::optional<Stored> old = open_if_sealing(context_, directory_)) {
    for (const SealedPart& file : format::sealed_files(old->manifest)) {
      if (!file.in_place) add_replaced_sealed_file(context_, directory_, file.path);
    }
  }
}

void FileTransaction::check_sealed_path(std::string_view path, bool replace) {
  check_publishable(context_, directory_, path, replace);
  add_replaced_sealed_file(context_, directory_, path);
}

// The manifest describes what every rank has written, so it is as private as their shards.
void FileTransaction::confine_marker() {
  if (call_.size > 1)
    keep_as_private_as(context_, directory_, list_saves(context_, directory_)[id_]);
  aio::confine(context_, lease_.file());
}

// The marker gets its name by a rename, which shows before any data is written that the commit's
// rename can work. A hard link must not stand in for it: NFS would keep the first name of the open
// file as .nfsXXXX throughout the save.
void FileTransaction::place_marker(bool overwrite) {
  const auto rename_marker = [&] {
    const Path starting = marker(Role::starting);
    const Path pending = marker(Role::pending);
    const auto rename = [&](bool replace) {
      return context_.retrying([&] { return context_.os().rename(starting, pending, replace); });
    };
    aio::Status renamed = rename(overwrite);
    if (renamed.refused() && !overwrite) renamed = rename(true);
    if (renamed.ok() || aio::status_if_present(context_, pending)) {
      lease_.file().note_renamed(pending);
      return true;
    }
    if (renamed.cause != aio::Cause::not_found) aio::check(renamed, starting);
    return false;
  };
  const auto name = [](const std::string& id) { return format::marker_name(id, Role::starting); };
  lease_.acquire(context_, {"save", directory_, name, rename_marker, [&] { remove_files(); }});
}

Path FileTransaction::claim(std::string_view name) {
  const std::lock_guard lock(mutex_);
  return files_.emplace_back(directory_ / name);
}

std::shared_ptr<ObjectWriter> FileTransaction::create(std::string_view name, WriteHints hints) {
  return create_file(context_, claim(name), std::move(hints), volume_);
}

bool FileTransaction::clone(const Place& original, std::string_view name) {
  if (!aio::is_within_limit(context_, original)) { // a link would share the original's mode
    context_.note_fallback(
        "a shard to be linked is readable by too many; writing the blocks afresh");
    return false;
  }
  const Path path = claim(name);
  const aio::Status linked = context_.retrying([&] { return context_.os().link(original, path); });
  // NFS can report a failure for a link that it made. Nobody else uses this name.
  if (!linked.ok() && !aio::status_if_present(context_, path)) {
    context_.note_fallback(
        text("hard links are unavailable ({}); writing the blocks afresh", aio::reason(linked)));
    return false;
  }
  // The original may be a fresh copy that nobody has synced, and its count of links has changed.
  std::optional<aio::File> file;
  try {
    file.emplace(context_, path, aio::Access::read);
  } catch (const aio::OsError& error) {
    // An SMB client cannot open the link while a reader on this machine has the original open.
    if (error.cause() != aio::Cause::transient) throw;
    discard(name);
    context_.note_fallback("a shard to be linked is in use; writing the blocks afresh");
    return false;
  }
  file->sync();
  file->close();
  return true;
}

void FileTransaction::discard(std::string_view name) {
  const Path path = directory_ / name;
  aio::check(context_.retrying([&] { return context_.os().remove(path); }), path);
}

void FileTransaction::fail_fenced() const {
  throw Error(Fault{.kind = ErrorKind::io,
                    .cause = "this save's marker is gone: another process took the save for "
                             "abandoned, or removed the folder",
                    .operation = "open",
                    .path = to_utf8(marker(Role::pending)),
                    .advice = "Do not save to one path from two machines at once; save again"});
}

// Locks are mandatory on SMB, so only the descriptor that holds the lock may read or write the
// marker.
void FileTransaction::stage(std::string_view manifest, bool read_back) {
  persist();
  if (!aio::status_if_present(context_, marker(Role::pending))) fail_fenced();
  confine_marker();
  lease_.file().write(0, bytes_of(manifest));
  lease_.file().sync();
  if (read_back) {
    // By its present name, as Wine cannot reopen a handle whose file has been renamed.
    aio::File(context_, marker(Role::pending), aio::Access::read).drop_cache();
    if (lease_.file().read_text(0, manifest.size()) != manifest) {
      fail(ErrorKind::damaged,
           text("{} does not read back as it was written", to_utf8(marker(Role::pending))));
    }
  }
  lease_.file().flush();
  stamp_ = manifest.substr(0, format::manifest_stamp_bytes);
  if (format::requires_sealed_files(manifest)) sealing_ = format::decode_manifest(manifest);
}

// After a rename that reported failure, and that may have happened all the same.
bool FileTransaction::is_committed() {
  try {
    if (read_stamp(context_, directory_) == stamp_) return true;
    // If it happened and a later save has replaced it since, that one may not be durable yet.
    keep_files_ = !aio::status_if_present(context_, marker(Role::pending)) &&
                  !aio::status_if_present(context_, marker(Role::dead));
  } catch (const Error&) {
    keep_files_ = true; // there is no telling
  }
  return false;
}

// Two saves that moved sealed files at once could take each other's. Each stages its manifest
// before it looks, so at least one of them sees the other.
void FileTransaction::check_committing_alone() {
  for (const auto& [id, files] : list_saves(context_, directory_)) {
    if (id == id_ || !files.pending) continue;
    const Path other = directory_ / format::marker_name(id, Role::pending);
    const auto status = aio::status_if_present(context_, other);
    const bool staged = status && status->size_bytes > 0;
    if (!staged || !is_running(context_, directory_, id, files)) continue;
    refuse_taken(other, "another save is about to commit to this folder, which has sealed files",
                 "Save again. If no other save is running, first remove that file");
  }
}

// NFS links a file by its handle, which works even if a fence has just renamed the marker. If the
// marker still has its name after the link, then whoever fences it later will see the commit.
void FileTransaction::confirm_linked_manifest() {
  keep_files_ = true;
  if (!aio::status_if_present(context_, marker(Role::pending))) {
    if (read_stamp(context_, directory_) == stamp_) discard(format::manifest_name);
    keep_files_ = false;
    fail_fenced();
  }
  lease_.release(); // NFS would keep a marker that is removed while it is open, as .nfsXXXX
}

void FileTransaction::replace_manifest(bool replace) {
  const Path manifest = manifest_path(directory_);
  const aio::Status renamed = aio::rename_path(context_, marker(Role::pending), manifest, replace,
                                               [&] { confirm_linked_manifest(); });
  lease_.release(); // a mandatory lock would keep readers out of the manifest
  if (!renamed.ok() && !is_committed()) {
    if (renamed.cause != aio::Cause::exists) aio::check(renamed, marker(Role::pending));
    refuse_taken(directory_, "another save has just put a checkpoint there",
                 "Choose another path, or ask to overwrite it");
  }
  keep_files_ = true;
}

void FileTransaction::publish() {
  const auto is_current = [&] { return read_stamp(context_, directory_) == stamp_; };
  try {
    if (is_current()) publish_files(context_, directory_, sealing_.value());
  } catch (const Error& error) {
    // Otherwise a later save has cleared them away.
    if (error.fault().os_code == 0 || is_current()) throw;
  }
}

void FileTransaction::commit(bool replace) {
  std::optional<Stored> old;
  if (replace && (sealing_ || open_if_sealing(context_, directory_))) {
    check_committing_alone();
    old = open_if_sealing(context_, directory_);
  }
  if (sealing_) {
    for (const SealedPart& file : format::sealed_files(*sealing_)) {
      check_publishable(context_, directory_, file.path, replace);
    }
    check_no_rivals(context_, directory_, *sealing_, old);
    if (replace) check_no_other_owner(context_, directory_, *sealing_, old);
  }
  try {
    if (old) retract_files(context_, directory_, old->manifest);
    replace_manifest(replace);
  } catch (...) {
    tidying(context_, [&] {
      if (!old || read_stamp(context_, directory_) != old->stamp) return;
      amending([&] { publish_files(context_, directory_, old->manifest); }, advise_repair);
    });
    throw;
  }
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
  clear_abandoned(context_, directory_, id_, {call_.job_id, call_.serial});
  if (replace) clear_replaced(context_, directory_, id_, stamp_, vouched_);
  if (!sealing_) return;
  // Last, as a save that this one has replaced can publish nothing once its files are gone.
  amending([&] { publish(); }, advise_repair);
}

// The marker goes last: while it is there, the next save knows that the rest is abandoned.
void FileTransaction::remove_files() noexcept {
  bool all_gone = true;
  for (const Path& file : files_) all_gone = aio::discard_file(context_, file) && all_gone;
  lease_.release();
  if (lease_.id().empty() || !all_gone) return;
  aio::discard_file(context_, marker(Role::starting));
  aio::discard_file(context_, marker(Role::pending));
}

// Other ranks may still be writing, and shards without a marker would pass for committed ones.
void FileTransaction::remove_for_all() noexcept {
  tidying(context_, [&] {
    const Path dead = marker(Role::dead);
    const aio::Status renamed = aio::rename_path(context_, marker(Role::pending), dead, true);
    if (renamed.cause != aio::Cause::not_found) aio::check(renamed, marker(Role::pending));
    const SaveFiles files = list_saves(context_, directory_)[id_];
    aio::side_by_side(files.shards.size(), [&](std::size_t index) {
      aio::discard_file(context_, directory_ / files.shards[index]);
    });
  });
}

} // namespace dscheckpoint::store
