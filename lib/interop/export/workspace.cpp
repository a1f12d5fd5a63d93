#include "interop/export/workspace.hpp"

#include "aio/paths.hpp"
#include "base/text.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "store/file/ownership.hpp"

#include <set>

namespace dscheckpoint::interop {
namespace {

constexpr std::string_view workspace_prefix = ".dscheckpoint-";

aio::Path lock_of(aio::Path workspace) { return workspace += ".lock"; }
aio::Path spare_name_of(aio::Path workspace) { return workspace += ".tmp"; }

bool remove_tree(aio::Context& context, const aio::Path& path) {
  const auto status = aio::status_if_present(context, path, aio::Links::keep);
  if (!status) return true;
  if (status->type != aio::FileType::directory) return aio::discard_file(context, path);
  for (const std::string& name : aio::list_directory(context, path)) {
    remove_tree(context, path / from_utf8(name));
  }
  return aio::discard_directory(context, path);
}

// The lock file goes last: while it is there, the next export looks here again.
void remove_workspace(aio::Context& context, const aio::Path& path) {
  if (remove_tree(context, spare_name_of(path)) && remove_tree(context, path)) {
    aio::discard_file(context, lock_of(path));
  }
}

// A workspace has an empty regular lock file, and nothing but folders under its other two names.
// A power cut can lose the lock file and keep the folder. Then only the check digits show that we
// made it.
bool is_workspace(aio::Context& context, const aio::Path& path, std::string_view id) {
  const auto lock = aio::status_if_present(context, lock_of(path), aio::Links::keep);
  const bool proven = lock ? lock->type == aio::FileType::regular && lock->size_bytes == 0
                           : checkpoint::has_check_digits(id);
  const auto is_folder_or_absent = [&](const aio::Path& name) {
    const auto found = aio::status_if_present(context, name, aio::Links::keep);
    return !found || found->type == aio::FileType::directory;
  };
  return proven && is_folder_or_absent(path) && is_folder_or_absent(spare_name_of(path));
}

} // namespace

Workspace::Workspace(aio::Context& context, const aio::Path& home) : context_(context) {
  try {
    // Another export may take the lock file for an abandoned one before it is locked. Where locks
    // do not work at all, that export can at worst make this one fail.
    constexpr unsigned most_tries = 8;
    for (unsigned tries = 0; tries < most_tries; ++tries) {
      remove();
      path_ = home / text("{}{}", workspace_prefix, checkpoint::new_id());
      lock_ = std::make_unique<aio::File>(context, lock_of(path_), aio::Access::create);
      if (lock_->try_lock().cause != aio::Cause::locked &&
          aio::status_if_present(context, lock_of(path_)))
        break;
    }
    aio::make_directory(context, spare_name_of(path_));
    aio::rename_checked(context, spare_name_of(path_), path_, true);
  } catch (...) {
    remove();
    throw;
  }
}

void Workspace::remove() noexcept {
  if (!lock_) return;
  if (left_behind_) {
    // Under its visible name no later export clears it away.
    const aio::Path visible = path_.parent_path() / to_utf8(path_.filename()).substr(1);
    const bool moved = aio::rename_path(context_, path_, visible, true).ok();
    context_.warn(moved ? text("the files that were replaced are in {}", to_utf8(visible))
                        : text("the files that were replaced are in {}, until the next load there",
                               to_utf8(path_)));
    if (!moved) return lock_.reset();
  }
  lock_.reset();
  checkpoint::tidying(context_, [&] { remove_workspace(context_, path_); });
}

void clear_abandoned_workspaces(aio::Context& context, const aio::Path& home) {
  std::set<std::string> ids;
  checkpoint::tidying(context, [&] {
    for (const std::string& name : aio::list_directory(context, home)) {
      if (!name.starts_with(workspace_prefix)) continue;
      const std::string id = name.substr(workspace_prefix.size(), format::id_digits);
      if (format::from_hex(id)) ids.insert(id);
    }
  });
  for (const std::string& id : ids) {
    const aio::Path path = home / text("{}{}", workspace_prefix, id);
    checkpoint::tidying(context, [&] {
      if (!is_workspace(context, path, id) || checkpoint::may_be_running(context, lock_of(path)))
        return;
      // Should the export be alive after all, it cannot publish a folder that has moved.
      const aio::Status moved = aio::rename_path(context, path, spare_name_of(path), true);
      if (moved.cause != aio::Cause::not_found) aio::check(moved, path);
      if (remove_tree(context, spare_name_of(path))) aio::discard_file(context, lock_of(path));
    });
  }
}

} // namespace dscheckpoint::interop
