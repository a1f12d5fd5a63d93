#include "audit/folder_verdicts.hpp"

#include "audit/walk.hpp"

#include <utility>

namespace dscheckpoint::auditing {
namespace {

void include_in_folder(Verdict& folder, const Verdict& inner) {
  const std::vector<Fault>& faults = inner.report.faults;
  folder.report.faults.insert(folder.report.faults.end(), faults.begin(), faults.end());
  folder.inner_fault_count += faults.size();
  // A repair of the folder leaves alone what has checksums of its own.
  const bool has_damage = !faults.empty() && gravest_kind(faults) != ErrorKind::flagged;
  folder.report.repairable = folder.report.repairable && !has_damage;
}

} // namespace

void FolderVerdicts::move_to(const std::filesystem::path& path) {
  while (!open_folders_.empty() && !lies_in(path, held_[open_folders_.back()].path)) close_folder();
}

void FolderVerdicts::add(Verdict verdict, bool is_folder) {
  verdict.enclosed = !open_folders_.empty();
  if (!verdict.enclosed && !is_folder) return deliver_(verdict);
  if (is_folder) {
    open_folders_.push_back(held_.size());
  } else {
    include_in_folder(held_[open_folders_.back()], verdict);
  }
  held_.push_back(std::move(verdict));
}

void FolderVerdicts::finish() {
  while (!open_folders_.empty()) close_folder();
}

void FolderVerdicts::close_folder() {
  const Verdict& folder = held_[open_folders_.back()];
  open_folders_.pop_back();
  if (!open_folders_.empty()) return include_in_folder(held_[open_folders_.back()], folder);
  for (const Verdict& verdict : std::exchange(held_, {})) deliver_(verdict);
}

} // namespace dscheckpoint::auditing
