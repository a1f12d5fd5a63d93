// Gives each folder's verdict the faults of all that lies in it.
#pragma once

#include "dscheckpoint/audit.hpp"

namespace dscheckpoint::auditing {

// Takes verdicts in the order of a walk, and delivers them in that order. Those from a folder on
// are held back until the walk has left that folder.
class FolderVerdicts {
public:
  explicit FolderVerdicts(const std::function<void(const Verdict&)>& deliver) : deliver_(deliver) {}

  // Completes the folders that do not contain `path`. Call it before `path` is checked.
  void move_to(const std::filesystem::path& path);
  void add(Verdict verdict, bool is_folder);
  void finish();

private:
  void close_folder();

  const std::function<void(const Verdict&)>& deliver_;
  std::vector<Verdict> held_;
  std::vector<std::size_t> open_folders_; // indexes into `held_`, the outermost first
};

} // namespace dscheckpoint::auditing
