#include "interop/export/atomic_output.hpp"

#include "aio/system.hpp"
#include "base/failure.hpp"
#include "store/rival_weights.hpp"

#include <algorithm>
#include <map>

namespace dscheckpoint::interop {
namespace {

[[noreturn]] void refuse_existing(const aio::Path& path, std::string cause, bool overwrite_helps) {
  throw Error(Fault{.kind = ErrorKind::exists,
                    .cause = std::move(cause),
                    .operation = "write",
                    .path = to_utf8(path),
                    .advice = overwrite_helps ? "Choose another path, or ask to overwrite"
                                              : "Choose another path, or move that away"});
}

void check_names(const std::vector<std::string>& files, const std::set<std::string>& directories) {
  std::map<std::string, std::string_view> taken;
  const auto check = [&](std::string_view path) {
    const std::string problem = aio::name_problem(path.substr(path.rfind('/') + 1));
    if (!problem.empty()) refuse("{} cannot be created here: {}", quote(path), problem);
    const auto [other, is_new] = taken.try_emplace(aio::name_key(path), path);
    if (!is_new) refuse("{} and {} would be one file here", quote(other->second), quote(path));
  };
  for (const std::string& file : files) check(file);
  for (const std::string& directory : directories) check(directory);
}

} // namespace

AtomicOutput::AtomicOutput(aio::Context& context, Layout layout, bool overwrite)
    : context_(context), layout_(std::move(layout)), overwrite_(overwrite) {
  const auto add_parents = [&](const std::string& path) {
    for (std::size_t end = path.find('/'); end != path.npos; end = path.find('/', end + 1)) {
      directories_.insert(path.substr(0, end));
    }
  };
  for (const std::string& file : layout_.files) add_parents(file);
  for (const std::string& directory : layout_.directories) add_parents(directory + "/");
  check_names(layout_.files, directories_);
  const auto indexes = std::stable_partition(
      layout_.files.begin(), layout_.files.end(), [](const std::string& file) {
        return !store::is_weights_index(file.substr(file.rfind('/') + 1));
      });
  first_index_ = static_cast<std::size_t>(indexes - layout_.files.begin());
  context.privacy().set_destination(layout_.folder);

  new_folder_ =
      layout_.owns_folder && !aio::status_if_present(context, layout_.folder, aio::Links::keep);
  const aio::Path home = new_folder_ ? aio::parent_directory(layout_.folder) : layout_.folder;
  parents_.emplace(context, home, aio::Audience{});
  store::clear_abandoned_workspaces(context, home);
  // An export that made this folder worked beside it.
  if (layout_.owns_folder && !new_folder_)
    store::clear_abandoned_workspaces(context, aio::parent_directory(home));
  if (!new_folder_) check_destination();
  make_workspace();
}

void AtomicOutput::make_workspace() {
  // The files of a private subfolder, old and new, pass through the workspace.
  aio::Audience limit;
  for (const std::string& directory : directories_) limit.intersect(limit_for(directory));
  workspace_ = std::make_unique<store::Workspace>(
      context_, new_folder_ ? aio::parent_directory(layout_.folder) : layout_.folder, limit);
  for (const std::string& directory : directories_) {
    aio::make_directory(context_, path_for(directory));
  }
}

void AtomicOutput::start_over() {
  given_up_ = std::move(workspace_);
  make_workspace();
}

void AtomicOutput::check_destination() const {
  if (layout_.owns_folder && !overwrite_ &&
      !aio::list_directory(context_, layout_.folder).empty()) {
    refuse_existing(layout_.folder, "the folder exists and is not empty", true);
  }
  // Links are not followed, so nothing that is already there can lead a stored name outside.
  for (const std::string& directory : directories_) {
    const aio::Path path = layout_.folder / from_utf8(directory);
    const auto found = aio::status_if_present(context_, path, aio::Links::keep);
    if (found && found->type != aio::FileType::directory) {
      refuse_existing(path, "a file or link exists where a folder must go", false);
    }
    if (found && aio::same_file(*found, layout_.source)) {
      refuse("the saved folder {} would be written into the checkpoint itself", quote(directory));
    }
  }
  for (const std::string& file : layout_.files) {
    const aio::Path path = layout_.folder / from_utf8(file);
    const auto found = aio::status_if_present(context_, path, aio::Links::keep);
    if (!found) continue;
    if (found->type != aio::FileType::regular && found->type != aio::FileType::link) {
      refuse_existing(path, "it exists and is not a regular file", false);
    }
    if (!overwrite_) refuse_existing(path, "it already exists", true);
  }
}

aio::Path AtomicOutput::path_for(const std::string& file) const {
  return workspace_->path() / from_utf8(file);
}

aio::Audience AtomicOutput::limit_for(const std::string& file) const {
  aio::Privacy& privacy = context_.privacy();
  return new_folder_ ? privacy.limit()
                     : privacy.limit_in_place_of(layout_.folder / from_utf8(file));
}

aio::Path AtomicOutput::backup_path(std::size_t index) const {
  return path_for(text("{}-{}.old", to_utf8(workspace_->path().filename()), index));
}

void AtomicOutput::publish() {
  new_folder_ ? publish_folder() : publish_files();
  parents_->keep();
  workspace_.reset();
  given_up_.reset();
}

void AtomicOutput::publish_folder() {
  for (const std::string& directory : directories_) {
    aio::sync_directory(context_, path_for(directory));
  }
  aio::sync_directory(context_, workspace_->path());
  aio::rename_checked(context_, workspace_->path(), layout_.folder, false);
  // From here it stays whole: emptying it again under its own name could be cut short.
  amending(
      [&] {
        aio::sync_directory(context_, aio::parent_directory(layout_.folder));
        parents_->sync_parents();
      },
      [](Fault& fault) {
        fault.advice = "The output is whole, but may not survive a power cut. Load it again";
      });
}

void AtomicOutput::publish_files() {
  try {
    for (const std::string& directory : directories_) {
      const aio::Path path = layout_.folder / from_utf8(directory);
      if (aio::status_if_present(context_, path, aio::Links::keep)) continue;
      aio::make_directory(context_, path);
      made_directories_.push_back(path);
    }
    withdraw_indexes();
    for (std::size_t index = 0; index < layout_.files.size(); ++index) {
      if (index == first_index_ && may_replace_set()) sync_folders();
      move_into_place(index);
    }
    sync_folders();
    parents_->sync_parents();
  } catch (...) {
    undo();
    throw;
  }
}

void AtomicOutput::sync_folders() {
  for (const std::string& directory : directories_) {
    aio::sync_directory(context_, layout_.folder / from_utf8(directory));
  }
  aio::sync_directory(context_, layout_.folder);
}

void AtomicOutput::withdraw_indexes() {
  if (!may_replace_set()) return;
  for (std::size_t index = first_index_; index < layout_.files.size(); ++index) {
    const aio::Path path = layout_.folder / from_utf8(layout_.files[index]);
    if (!aio::status_if_present(context_, path, aio::Links::keep)) continue;
    withdrawn_.push_back(index);
    aio::rename_checked(context_, path, backup_path(index), true);
  }
  sync_folders(); // also if a killed export has withdrawn the index and not synced
}

void AtomicOutput::move_into_place(std::size_t index) {
  const std::string& file = layout_.files[index];
  const aio::Path path = layout_.folder / from_utf8(file);
  const auto old =
      overwrite_ ? aio::status_if_present(context_, path, aio::Links::keep) : std::nullopt;
  moves_.push_back({aio::path_status(context_, path_for(file)), old.has_value()});
  if (old) {
    // A second link keeps the old file under its own name until the new one takes that over.
    const auto link = [&] { return context_.os().link(path, backup_path(index)); };
    if (old->type == aio::FileType::link || !context_.retrying(link).ok()) {
      aio::rename_checked(context_, path, backup_path(index), true);
    }
  }
  aio::rename_checked(context_, path_for(file), path, overwrite_);
}

// Undoes the moves of the files from `first` on, and returns whether all of them are undone.
bool AtomicOutput::undo_moves(std::size_t first) noexcept {
  bool all = true;
  for (; moves_.size() > first; moves_.pop_back()) {
    const std::size_t index = moves_.size() - 1;
    const Move& move = moves_.back();
    const aio::Path path = layout_.folder / from_utf8(layout_.files[index]);
    try {
      if (move.replaces) {
        restore_backup(index);
      } else if (const auto now = aio::status_if_present(context_, path, aio::Links::keep);
                 now && aio::same_file(*now, move.staged)) {
        all = aio::discard_file(context_, path) && all;
      }
    } catch (const Error&) {
      // A backup may now be the only copy of an earlier file.
      if (move.replaces) workspace_->leave_behind();
      all = false;
    }
  }
  return all;
}

void AtomicOutput::restore_backup(std::size_t index) {
  if (!aio::status_if_present(context_, backup_path(index), aio::Links::keep)) return;
  aio::rename_checked(context_, backup_path(index),
                      layout_.folder / from_utf8(layout_.files[index]), true);
}

// The steps of publishing in reverse, each durable before the next. If one fails, the rest must not
// follow, as it would put an index over a mix of shards.
void AtomicOutput::undo_set() noexcept {
  try {
    const bool has_new_index = moves_.size() > first_index_;
    if (!undo_moves(first_index_)) return workspace_->leave_behind();
    if (has_new_index) sync_folders();
    const bool has_new_shards = !moves_.empty();
    if (!undo_moves(0)) return workspace_->leave_behind();
    if (has_new_shards) sync_folders();
    for (const std::size_t index : withdrawn_) restore_backup(index);
  } catch (const Error&) {
    workspace_->leave_behind();
  }
}

void AtomicOutput::undo() noexcept {
  if (may_replace_set()) {
    undo_set();
  } else {
    undo_moves(0);
  }
  for (; !made_directories_.empty(); made_directories_.pop_back()) {
    aio::discard_directory(context_, made_directories_.back());
  }
}

} // namespace dscheckpoint::interop
