// Output files that appear whole or not at all.
#pragma once

#include "aio/paths.hpp"
#include "store/file/workspace.hpp"

#include <set>

namespace dscheckpoint::interop {

// Files are written into a hidden folder and then renamed into place: the folder itself if the
// destination is new, and else file by file, which a failure undoes. The destructor removes
// whatever has not been published. A sharded set's old index is withdrawn first and its new one
// comes last, so that a kill never leaves an index over a mix of old and new shards.
class AtomicOutput {
public:
  struct Layout {
    aio::Path folder;               // the destination; the paths below are relative to it
    std::vector<std::string> files; // published in this order, except for indexes
    std::vector<std::string> directories;
    bool owns_folder = false; // the folder is the output, and not just where the output goes
    aio::FileStatus source;   // a folder that no output may go into
  };

  // Refuses names that this OS cannot hold or that are taken, before anything is written.
  AtomicOutput(aio::Context& context, Layout layout, bool overwrite);

  // Where the caller is to create, sync and close one of the layout's files.
  [[nodiscard]] aio::Path path_for(const std::string& file) const;
  // Who may read that file: no more people than the sources, or than the file that it replaces.
  [[nodiscard]] aio::Audience limit_for(const std::string& file) const;
  // Once: goes on in a new hidden folder. A FUSE mount may end a failed write after the file's
  // close, and would then put it back over a new file of the same name.
  void start_over();
  void publish();

private:
  // A file whose move into place has begun.
  struct Move {
    aio::FileStatus staged;
    bool replaces;
  };

  void check_destination() const;
  void make_workspace();
  void publish_folder();
  void publish_files();
  [[nodiscard]] bool may_replace_set() const {
    return overwrite_ && first_index_ < layout_.files.size();
  }
  void withdraw_indexes();
  void sync_folders();
  void move_into_place(std::size_t index);
  bool undo_moves(std::size_t first) noexcept;
  void restore_backup(std::size_t index);
  void undo_set() noexcept;
  void undo() noexcept;
  [[nodiscard]] aio::Path backup_path(std::size_t index) const;

  aio::Context& context_;
  Layout layout_;
  bool overwrite_;
  std::set<std::string> directories_; // all that the output needs; a parent sorts before its child
  bool new_folder_ = false;
  std::optional<aio::NewDirectories> parents_;
  std::unique_ptr<store::Workspace> given_up_;
  std::unique_ptr<store::Workspace> workspace_;
  std::vector<aio::Path> made_directories_; // in the destination
  std::vector<Move> moves_;
  std::size_t first_index_ = 0;        // in layout_.files, which ends with the indexes
  std::vector<std::size_t> withdrawn_; // the indexes that have been moved to their backups
};

} // namespace dscheckpoint::interop
