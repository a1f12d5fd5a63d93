// Finding the checkpoints at or below a path.
#pragma once

#include "interop/foreign.hpp"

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
};

struct WalkOptions {
  bool recursive = false;
  bool with_seals = true;         // a seal is a find
  bool with_sealed_files = false; // and so is each file that it covers
  bool needs_every_file = false;  // one that cannot be read is a fault, whatever its name
};

// Hands over each find in name order, and at least one. `take` says whether the find counts; what
// it throws passes through. Links to files are followed, and links to folders below `root` are not.
void walk(aio::Context& context, const aio::Path& root, WalkOptions options,
          const std::function<bool(const Find&)>& take);

// Other programs write a manifest.json too, so that name alone does not make a checkpoint.
bool starts_like_manifest(aio::Context& context, const aio::Path& folder);
// Whether a folder with these entries has a checkpoint of ours, committed or not.
bool holds_checkpoint(aio::Context& context, const aio::Path& folder,
                      const std::vector<std::string>& names);
// The kind of something that the user named and that is no folder. Refuses it if it has none.
interop::ForeignKind named_file_kind(aio::Context& context, const aio::Path& path);

// Runs `work`, and returns its faults. A cancellation passes through.
std::vector<Fault> faults_of(const std::function<void()>& work);

} // namespace dscheckpoint::auditing
