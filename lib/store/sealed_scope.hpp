// Which files a seal is responsible for.
//
// A checkpoint or another seal inside a sealed folder has checksums of its own, and is replaced or
// deleted as part of ordinary work. The outer seal therefore leaves those files out. Seals that
// were written before the inner one existed, or by an older release, still list them, and readers
// must ignore those entries.
#pragma once

#include "store/manifest.hpp"

#include <map>
#include <set>

namespace dscheckpoint::store {

// Whether a folder with these entries has a checkpoint of ours, committed or not.
bool holds_checkpoint(aio::Context& context, const Path& folder,
                      const std::vector<std::string>& names);

struct SealContents {
  // The regular files and the links to them, by their '/'-separated paths from the sealed path.
  std::map<std::string, aio::FileStatus> files;
  std::vector<Path> inner;       // the outermost checkpoints and seals' subjects, in name order
  std::vector<Path> unsupported; // links to folders, pipes, devices
};

// Lists what a new seal of the folder or file `path` would cover, and what it would leave out.
SealContents list_seal_contents(aio::Context& context, const Path& path);

// Decides which entries of a committed manifest count. For one thread; it looks at each folder
// once, and does not outlive `stored`.
class SealScope {
public:
  SealScope(aio::Context& context, const Stored& stored);

  // Whether the seal answers for the file that the manifest lists as `path`. It is always true for
  // the sealed files of a checkpoint and for the seal of one file.
  [[nodiscard]] bool covers(const std::string& path);

private:
  struct Folder {
    bool has_seal = false;
    bool has_checkpoint = false;
    std::set<std::string> files_with_seals;
    // The paths of the checkpoint's sealed files; none if its manifest cannot be read.
    std::optional<std::set<std::string>> checkpoint_files;
  };

  const Folder& look_at(const std::string& folder);

  aio::Context& context_;
  std::optional<Path> root_;                 // of a sealed folder
  std::set<std::string> listed_checkpoints_; // the folders whose shards the seal lists
  std::map<std::string, Folder> folders_;    // by their paths, which end in '/' or are empty
};

} // namespace dscheckpoint::store
