#include "store/file/workspace.hpp"

#include "aio/paths.hpp"
#include "base/text.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "store/saves.hpp"

#include <set>

namespace dscheckpoint::store {
namespace {

constexpr std::string_view workspace_prefix = aio::work_folder_prefix;

aio::Path lock_of(aio::Path workspace) { return workspace += ".lock"; }
aio::Path draft_name_of(aio::Path workspace) { return workspace += ".tmp"; }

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
  if (remove_tree(context, draft_name_of(path)) && remove_tree(context, path)) {
    aio::discard_file(context, lock_of(path));
  }
}

// A workspace has an empty regular lock file, and nothing but folders under its other two names.
// A power cut can lose the lock file and keep the folder. Then only the check digits show that we
// made it. With both proofs it may be a file or link, which a killed save has swapped its folder
// for.
bool is_workspace(aio::Context& context, const aio::Path& path, std::string_view id) {
  const auto lock = aio::status_if_present(context, lock_of(path), aio::Links::keep);
  const bool proven = lock ? lock->type == aio::FileType::regular && lock->size_bytes == 0
                           : store::has_check_digits(id);
  const auto is_folder_or_absent = [&](const aio::Path& name) {
    const auto found = aio::status_if_present(context, name, aio::Links::keep);
    return !found || found->type == aio::FileType::directory;
  };
  if (proven && lock && store::has_check_digits(id)) return true;
  return proven && is_folder_or_absent(path) && is_folder_or_absent(draft_name_of(path));
}

} // namespace

Workspace::Workspace(aio::Context& context, const aio::Path& home, aio::Audience limit)
    : context_(context), home_(home) {
  const auto lock_name = [](const std::string& id) {
    return text("{}{}.lock", workspace_prefix, id);
  };
  const auto is_still_there = [&] {
    return aio::status_if_present(context, lock_of(path())).has_value();
  };
  try {
    lease_.acquire(context, {"load", home, lock_name, is_still_there, [&] { remove(); }});
    limit.intersect(context.privacy().limit());
    const aio::Path draft = draft_name_of(path());
    aio::check(aio::make_directory_within(context, limit, draft), draft);
    aio::rename_checked(context, draft, path(), true);
  } catch (...) {
    remove();
    throw;
  }
}

aio::Path Workspace::path() const { return home_ / text("{}{}", workspace_prefix, lease_.id()); }

void Workspace::remove() noexcept {
  if (lease_.id().empty()) return;
  if (left_behind_) {
    // Under its visible name no later export clears it away.
    const aio::Path visible = path().parent_path() / to_utf8(path().filename()).substr(1);
    const bool moved = aio::rename_path(context_, path(), visible, true).ok();
    context_.warn(moved ? text("the files that were replaced are in {}", to_utf8(visible))
                        : text("the files that were replaced are in {}, until the next load there",
                               to_utf8(path())));
    if (!moved) return lease_.release();
  }
  lease_.release();
  store::tidying(context_, [&] { remove_workspace(context_, path()); });
}

void clear_abandoned_workspaces(aio::Context& context, const aio::Path& home) {
  std::set<std::string> ids;
  store::tidying(context, [&] {
    for (const std::string& name : aio::list_directory(context, home)) {
      if (!name.starts_with(workspace_prefix)) continue;
      const std::string id = name.substr(workspace_prefix.size(), format::id_digits);
      if (format::from_hex(id)) ids.insert(id);
    }
  });
  for (const std::string& id : ids) {
    const aio::Path path = home / text("{}{}", workspace_prefix, id);
    store::tidying(context, [&] {
      if (!is_workspace(context, path, id)) return;
      const auto fence = Lease::fence(context, lock_of(path), path, draft_name_of(path));
      if (fence == Lease::Fence::held) return;
      // It may be a step that a killed deletion has renamed, and a power cut could rename back.
      if (fence == Lease::Fence::fenced) aio::sync_directory(context, home);
      if (remove_tree(context, draft_name_of(path))) aio::discard_file(context, lock_of(path));
    });
  }
}

} // namespace dscheckpoint::store
