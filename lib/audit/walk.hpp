// Finding the checkpoints at or below a path.
#pragma once

#include "interop/cover/cover.hpp"
#include "interop/open/open.hpp"

#include <functional>

namespace dscheckpoint::auditing {

// A checkpoint, or a place where one may be hidden from us.
struct Find {
  aio::Path path;
  std::optional<interop::ForeignKind> kind; // none: one of ours, unless there is a fault
  std::optional<Fault> fault;
  bool named = false;                // it is the root itself
  std::string_view unchecked_format; // of something that is recognised and cannot be checked
  std::string unchecked;             // why not
  std::optional<aio::Path> sealed;   // `path`, or the folder above it, whose seal covers it
  // Of a file that is reached by itself, or through a link, and that a checkpoint or a seal covers.
  std::optional<interop::Cover> cover;
};

struct WalkOptions {
  bool recursive = false;
  bool with_seals = true;         // a seal is a find
  bool with_sealed_files = false; // and so is each file that it covers
  bool needs_every_file = false;  // one that cannot be read is a fault, whatever its name
};

// Hands over each find, and at least one. A folder's find is directly followed by those inside it.
// Without `recursive`, only a folder that directly holds something to check has its subfolders
// searched. `take` says whether the find counts; what it throws passes through. Links to files are
// followed, and links to folders below `root` are not.
void walk(aio::Context& context, const aio::Path& root, WalkOptions options,
          const std::function<bool(const Find&)>& take);

// Whether `path` is `folder` or lies below it, going by their spelling alone.
bool lies_in(const aio::Path& path, const aio::Path& folder);

// Runs `work`, and returns its faults. A cancellation passes through.
std::vector<Fault> faults_of(const std::function<void()>& work);

} // namespace dscheckpoint::auditing
