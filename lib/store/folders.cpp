#include "store/folders.hpp"

#include "aio/paths.hpp"
#include "store/commits.hpp"
#include "store/file/workspace.hpp"

namespace dscheckpoint::store {
namespace {

// Removes the workspace's empty folder. Its name stays reserved, and is cleared as before.
void vacate(aio::Context& context, const Workspace& workspace) {
  const Path path = workspace.path();
  aio::check(context.retrying([&] { return context.os().remove_directory(path); }), path);
}

} // namespace

void rename_folder(aio::Context& context, const Path& from, const Path& to) {
  aio::rename_checked(context, from, to, false);
  aio::sync_directory(context, aio::parent_directory(to));
}

// A folder takes the place of the workspace's own, here and below, so that it is renamed only
// within one parent.
void remove_folder(aio::Context& context, const Path& folder) {
  const Workspace trash(context, aio::parent_directory(folder));
  vacate(context, trash);
  aio::rename_checked(context, folder, trash.path(), false);
  try {
    aio::sync_directory(context, aio::parent_directory(folder));
  } catch (...) {
    // A power cut may still undo the rename, so the contents must not be deleted.
    tidying(context, [&] { aio::rename_checked(context, trash.path(), folder, false); });
    throw;
  }
}

void build_folder(aio::Context& context, const Path& folder,
                  const std::function<void(const Path&)>& fill) {
  aio::NewDirectories parent(context, aio::parent_directory(folder));
  const Workspace workspace(context, aio::parent_directory(folder));
  vacate(context, workspace);
  fill(workspace.path());
  aio::rename_checked(context, workspace.path(), folder, true); // it may replace an empty folder
  aio::sync_directory(context, aio::parent_directory(folder));
  parent.keep();
}

void clear_unfinished_folders(aio::Context& context, const Path& parent) {
  clear_abandoned_workspaces(context, parent);
}

} // namespace dscheckpoint::store
