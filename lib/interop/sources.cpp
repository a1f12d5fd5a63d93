#include "interop/sources.hpp"

#include "aio/worker_group.hpp"
#include "base/text.hpp"
#include "format/checksum.hpp"
#include "format/endian.hpp"
#include "store/file/file_object.hpp"
#include "store/registry.hpp"

#include <algorithm>
#include <cerrno>
#include <deque>

namespace dscheckpoint::interop {
namespace {

std::uint64_t number_for(std::string_view words) { return format::checksum(bytes_of(words)).low; }

// The URL and the ETag take the places of an inode and a time.
aio::FileStatus remote_status(const aio::Path& url, aio::FileType type,
                              const store::ObjectStatus& status = {}) {
  return {.type = type,
          .size_bytes = status.size_bytes,
          .changed_ns = static_cast<std::int64_t>(number_for(status.version)),
          .device = UINT64_MAX,
          .inode = number_for(to_utf8(url))};
}

[[noreturn]] void fail_no_object(const aio::Path& url) {
  throw Error(Fault{.kind = ErrorKind::io,
                    .cause = "no key is this path, and no key starts with this path and a slash",
                    .operation = "open",
                    .path = to_utf8(url),
                    .os_code = ENOENT,
                    .advice = "Check the path"});
}

// What one operation has learnt about the keys of buckets. Threads may share it.
class RemoteSources {
public:
  explicit RemoteSources(aio::Context& context) : context_(context) {}

  static RemoteSources& of(aio::Context& context) {
    return context.kept<RemoteSources>("remote sources", context);
  }

  // Whether file() would need no request.
  bool knows(const store::Place& url) {
    const std::lock_guard lock(mutex_);
    const Listed listed = find_listed(url);
    return files_.contains(url) || refusals_.contains(url) || is_top(url) ||
           listed == Listed::absent || listed == Listed::folder;
  }

  std::optional<aio::FileStatus> file(const store::Place& url) {
    if (!knows(url)) open(url);
    const std::lock_guard lock(mutex_);
    if (const auto known = files_.find(url); known != files_.end()) return known->second;
    if (refusals_.contains(url)) throw Error(refusals_.at(url));
    return std::nullopt;
  }

  std::optional<aio::FileStatus> find(const store::Place& url) {
    if (const auto status = file(url)) return status;
    const Listed found = listed(url);
    const bool is_folder = found == Listed::unknown
                               ? store::open(context_, url)->presence() != store::Presence::absent
                               : found == Listed::folder;
    return is_folder ? std::optional(remote_status(url, aio::FileType::directory)) : std::nullopt;
  }

  std::optional<aio::FileType> type(const store::Place& url) {
    if (listed(url) == Listed::file) return aio::FileType::regular;
    const auto status = find(url);
    return status ? std::optional(status->type) : std::nullopt;
  }

  std::vector<std::string> list(const store::Place& url) {
    std::unique_lock lock(mutex_);
    if (const auto known = listings_.find(url); known != listings_.end())
      return known->second.names;
    lock.unlock();
    const std::unique_ptr<store::Store> place = store::open(context_, url);
    Listing listing{place->list(), place->list_places()};
    lock.lock();
    return listings_.try_emplace(url, std::move(listing)).first->second.names;
  }

  // An open object holds its first bytes, so only the latest few stay open.
  std::shared_ptr<store::Object> open(const store::Place& url) {
    constexpr std::size_t most_objects = 256;
    std::unique_lock lock(mutex_);
    const auto known = std::ranges::find(objects_, url.path(), &store::Object::path);
    if (known != objects_.end()) return *known;
    lock.unlock();
    std::shared_ptr<store::Object> object;
    try {
      object = store::open_object(context_, url);
    } catch (const Error& error) {
      lock.lock();
      if (error.fault().os_code == EACCES) refusals_.try_emplace(url, error.fault());
      throw;
    }
    lock.lock();
    files_.try_emplace(
        url, object ? std::optional(remote_status(url, aio::FileType::regular, object->status()))
                    : std::nullopt);
    if (object) objects_.push_front(object);
    if (objects_.size() > most_objects) objects_.pop_back();
    return object;
  }

private:
  struct Listing {
    std::vector<std::string> names;
    std::vector<std::string> folders;
  };
  enum class Listed { unknown, absent, file, folder };

  Listed listed(const store::Place& url) {
    const std::lock_guard lock(mutex_);
    return find_listed(url);
  }

  [[nodiscard]] Listed find_listed(const store::Place& url) const {
    if (is_top(url)) return Listed::unknown;
    const auto listing = listings_.find(url.parent_path());
    if (listing == listings_.end()) {
      return find_listed(url.parent_path()) == Listed::absent ? Listed::absent : Listed::unknown;
    }
    const std::string name = to_utf8(url.filename());
    if (std::ranges::binary_search(listing->second.folders, name)) return Listed::folder;
    return std::ranges::binary_search(listing->second.names, name) ? Listed::file : Listed::absent;
  }

  aio::Context& context_;
  std::mutex mutex_; // for the rest
  std::map<aio::Path, std::optional<aio::FileStatus>> files_;
  std::map<aio::Path, Fault> refusals_;
  std::map<aio::Path, Listing> listings_;
  std::deque<std::shared_ptr<store::Object>> objects_; // the latest first
};

} // namespace

bool is_top(const aio::Path& path) {
  return is_local(path) ? aio::is_root(path) : is_local(path.parent_path());
}

std::optional<aio::FileStatus> find_source(aio::Context& context, const aio::Path& path,
                                           aio::Links links) {
  return is_local(path) ? aio::status_if_present(context, path, links)
                        : RemoteSources::of(context).find(store::Place(path));
}

aio::FileStatus source_status(aio::Context& context, const aio::Path& path) {
  if (is_local(path)) return aio::path_status(context, path);
  if (const auto status = find_source(context, path)) return *status;
  fail_no_object(path);
}

std::vector<std::string> list_source(aio::Context& context, const aio::Path& folder) {
  return is_local(folder) ? aio::list_directory(context, folder)
                          : RemoteSources::of(context).list(store::Place(folder));
}

std::optional<aio::FileType> entry_type(aio::Context& context, const aio::Path& path) {
  if (!is_local(path)) return RemoteSources::of(context).type(store::Place(path));
  const auto status = aio::status_if_present(context, path, aio::Links::keep);
  return status ? std::optional(status->type) : std::nullopt;
}

// A server refuses to say that a key is missing to a user who may not list its bucket.
std::optional<aio::FileStatus> status_if_visible(aio::Context& context, const aio::Path& path,
                                                 aio::Links links) {
  try {
    return is_local(path) ? aio::status_if_present(context, path, links)
                          : RemoteSources::of(context).file(store::Place(path));
  } catch (const aio::OsError& error) {
    if (error.cause() != aio::Cause::permission) throw;
  } catch (const Error& error) {
    if (error.fault().os_code != EACCES) throw;
  }
  return std::nullopt;
}

void look_ahead(aio::Context& context, std::vector<aio::Path> files) {
  constexpr std::size_t most_requests = 24;
  std::erase_if(files, [&](const aio::Path& file) {
    return is_local(file) || RemoteSources::of(context).knows(store::Place(file));
  });
  if (files.size() < 2) return;
  aio::WorkerGroup group(context, "list", 0);
  aio::WorkerGroup::Tickets tickets(group, files.size());
  group.run(static_cast<unsigned>(std::min(files.size(), most_requests)), [&](unsigned) {
    while (const auto index = tickets.take()) status_if_visible(context, files[*index]);
  });
}

std::shared_ptr<store::Object> open_source(aio::Context& context, const aio::Path& path,
                                           store::ReadHints hints) {
  if (is_local(path)) return store::open_existing_file(context, path, hints);
  std::shared_ptr<store::Object> object = RemoteSources::of(context).open(store::Place(path));
  if (!object) fail_no_object(path);
  return object;
}

bool has_status(const store::Object& object, const aio::FileStatus& status) {
  return is_local(object.path())
             ? object.status() == store::status_of_file(status)
             : remote_status(object.path(), aio::FileType::regular, object.status()) == status;
}

} // namespace dscheckpoint::interop
