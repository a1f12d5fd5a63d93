#include "interop/workspace.hpp"

#include "base/text.hpp"
#include "checkpoint/attempt.hpp"
#include "checkpoint/directory.hpp"
#include "format/checksum.hpp"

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

} // namespace

Workspace::Workspace(aio::Context& context, const aio::Path& home)
    : context_(context), path_(home / text("{}{}", workspace_prefix, checkpoint::new_id())),
      lock_(std::make_unique<aio::File>(context, lock_of(path_), aio::Access::create)) {
  // Without a lock, another export can at worst make this one fail.
  static_cast<void>(lock_->try_lock());
  try {
    aio::make_directory(context, spare_name_of(path_));
    aio::rename_checked(context, spare_name_of(path_), path_, true);
  } catch (...) {
    remove();
    throw;
  }
}

void Workspace::remove() noexcept {
  lock_.reset();
  if (left_behind_) return context_.warn(text("earlier files remain in {}", to_utf8(path_)));
  checkpoint::tidying(context_, [&] { remove_workspace(context_, path_); });
}

void clear_abandoned_workspaces(aio::Context& context, const aio::Path& home) {
  std::set<aio::Path> found;
  checkpoint::tidying(context, [&] {
    for (const std::string& name : aio::list_directory(context, home)) {
      if (!name.starts_with(workspace_prefix)) continue;
      const std::string stem = name.substr(0, name.find('.', 1));
      if (format::from_hex(stem.substr(workspace_prefix.size()))) found.insert(home / stem);
    }
  });
  for (const aio::Path& path : found) {
    checkpoint::tidying(context, [&] {
      if (checkpoint::may_be_running(context, lock_of(path))) return;
      // Should the export be alive after all, it cannot publish a folder that has moved.
      const aio::Status moved = aio::rename_path(context, path, spare_name_of(path), true);
      if (moved.cause != aio::Cause::not_found) aio::check(moved, path);
      if (remove_tree(context, spare_name_of(path))) aio::discard_file(context, lock_of(path));
    });
  }
}

} // namespace dscheckpoint::interop
