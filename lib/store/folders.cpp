#include "store/folders.hpp"

#include "aio/paths.hpp"
#include "store/file/workspace.hpp"

namespace dscheckpoint::store {

void rename_folder(aio::Context& context, const Path& from, const Path& to) {
  aio::rename_checked(context, from, to, false);
  aio::sync_directory(context, aio::parent_directory(to));
}

void remove_folder(aio::Context& context, const Path& folder) {
  const Workspace trash(context, aio::parent_directory(folder));
  aio::rename_checked(context, folder, trash.path() / "deleted", false);
  aio::sync_directory(context, aio::parent_directory(folder));
}

void build_folder(aio::Context& context, const Path& folder,
                  const std::function<void(const Path&)>& fill) {
  aio::NewDirectories parent(context, aio::parent_directory(folder));
  const Workspace workspace(context, aio::parent_directory(folder));
  const Path draft = workspace.path() / "unfinished";
  fill(draft);
  aio::rename_checked(context, draft, folder, true); // it may replace an empty folder
  aio::sync_directory(context, aio::parent_directory(folder));
  parent.keep();
}

void clear_unfinished_folders(aio::Context& context, const Path& parent) {
  clear_abandoned_workspaces(context, parent);
}

} // namespace dscheckpoint::store
