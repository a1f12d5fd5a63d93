// Where a checkpoint, a run or one of their objects lies: in a folder, or under a URL.
#pragma once

#include "aio/context.hpp"

namespace dscheckpoint::store {

using aio::Path;

// A path that a user has typed becomes a Place through locate(), and only a Place can be opened as
// a Store. So no store ever sees a `~`, a malformed URL or a URL with credentials in it.
class Place {
public:
  Place() = default;
  // For a path that needs no checking, such as one that was found by listing a folder.
  explicit Place(Path located);

  // Whether the operating system serves it, so that it has modes, links, locks and renames.
  [[nodiscard]] bool is_local() const;
  [[nodiscard]] bool empty() const { return path_.empty(); }

  [[nodiscard]] Place operator/(const Path& name) const;
  [[nodiscard]] Place parent_path() const { return Place(path_.parent_path()); }
  [[nodiscard]] Path filename() const { return path_.filename(); }

  // The spelling for messages and results. Give it to the operating system only if is_local().
  [[nodiscard]] const Path& path() const { return path_; }
  operator const Path&() const { return path_; } // NOLINT(*-explicit-*)

  bool operator==(const Place& other) const { return path_ == other.path_; }

private:
  Path path_;
};

// Checks a URL, or does aio::locate() for any other path. The first form also makes it absolute.
Place locate(const Path& typed);
Place locate(aio::Context& context, const Path& typed);
// Returns a path that is the same for all spellings of one place, unless they involve links.
Path key_of(const Path& typed);

} // namespace dscheckpoint::store
