// The folder in which the ranks of a group meet: its layout, and its removal.
//
//   JOB-N.meeting/        askK  call  verdict  0.alive  0.tmp  0.left  made
//   JOB-N.meeting/ranks/  R.alive  R.tmp  R.answerK  R.part  R.left, for each rank but 0
//
// Only the ranks that have children, one in 32, have to list a folder that grows with the group.
#pragma once

#include "aio/context.hpp"

namespace dscheckpoint::store {

class RendezvousFolder {
public:
  static constexpr std::string_view made = "made"; // the ranks created the checkpoint's folder
  // The suffixes of a rank's files, apart from its notes.
  static constexpr std::string_view alive = ".alive"; // locked, and extended as a sign of life
  static constexpr std::string_view left = ".left";
  static constexpr std::string_view draft = ".tmp";

  RendezvousFolder(aio::Context& context, aio::Path path)
      : context_(context), path_(std::move(path)) {}

  [[nodiscard]] const aio::Path& path() const { return path_; }
  [[nodiscard]] aio::Path others() const { return path_ / "ranks"; }
  [[nodiscard]] aio::Path file_of(std::uint32_t rank, std::string_view suffix) const;

  // The sorted names in path() or others(); none if it is gone.
  [[nodiscard]] std::vector<std::string> names_in(const aio::Path& folder) const;
  [[nodiscard]] std::vector<aio::Path> files() const; // only those with names that we give
  // Whether ranks made it, and none of them seems to be alive, by the hint of Lease::may_be_held().
  [[nodiscard]] bool is_abandoned() const;
  void remove() const;

private:
  aio::Context& context_;
  aio::Path path_;
};

// The R of a name that is R and the suffix.
std::optional<std::uint32_t> rank_in(std::string_view name, std::string_view suffix);

} // namespace dscheckpoint::store
