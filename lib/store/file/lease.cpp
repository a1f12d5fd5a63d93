#include "store/file/lease.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "store/saves.hpp"

namespace dscheckpoint::store {

void Lease::acquire(aio::Context& context, const Terms& terms) {
  constexpr unsigned most_tries = 8;
  for (unsigned tries = 0; tries < most_tries; ++tries) {
    if (try_to_acquire(context, terms)) return;
    if (file_) terms.give_back();
    id_.clear();
  }
  fail(ErrorKind::io, text("another process keeps removing this {}'s files from {}", terms.work,
                           to_utf8(terms.folder)));
}

bool Lease::try_to_acquire(aio::Context& context, const Terms& terms) {
  const std::string id = new_id();
  const aio::Path lock = terms.folder / terms.lock_name(id);
  file_.reset();
  try {
    file_ = aio::File::open_if_present(context, lock, aio::Access::create);
  } catch (const aio::OsError& error) {
    if (error.cause() != aio::Cause::exists) throw;
    // The ID is new, so the file is ours. An SMB client can report this while another client is
    // clearing the folder.
    aio::discard_file(context, lock);
    return false;
  }
  if (!file_) { // the folder, still empty, was taken for an abandoned save's
    aio::make_directory(context, terms.folder);
    return false;
  }
  id_ = id;
  const aio::Status locked = file_->try_lock();
  if (locked.cause == aio::Cause::locked) return false;
  if (!locked.ok()) {
    context.note_fallback(
        text("file locks are unavailable ({}); the files of a killed {} cannot be "
             "told from those of a running one",
             aio::reason(locked), terms.work));
  }
  return terms.confirm();
}

bool Lease::may_be_held(aio::Context& context, const aio::Path& lock) {
  const auto file = aio::File::open_if_present(context, lock, aio::Access::update);
  return file && !file->test_lock().ok();
}

Lease::Fence Lease::fence(aio::Context& context, const aio::Path& lock, const aio::Path& from,
                          const aio::Path& to) {
  if (may_be_held(context, lock)) return Fence::held;
  const aio::Status renamed = aio::rename_path(context, from, to, true);
  if (renamed.cause == aio::Cause::not_found) return Fence::gone;
  aio::check(renamed, from);
  return Fence::fenced;
}

} // namespace dscheckpoint::store
