#include "faults/simulated_disk.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <functional>
#include <random>

namespace dscheckpoint::testing {
namespace {

using aio::Cause;
using aio::Status;
using Change = DiskImage::Change;
using Node = DiskImage::Node;

constexpr std::size_t no_node = DiskImage::no_node;
constexpr std::size_t sector_bytes = 512;

Status missing(const char* call) { return {Cause::not_found, ENOENT, call}; }
Status taken(const char* call) { return {Cause::exists, EEXIST, call}; }

// With `tear`, each sector of a write lands or not by the toss of a coin.
void apply_change(const Change& change, DiskImage::Content& content, std::mt19937_64* tear) {
  for (const auto& [name, node] : change.entries) {
    content.entries.erase(name);
    if (node != no_node) content.entries[name] = node;
  }
  if (!change.entries.empty()) return;
  std::string bytes = *content.bytes;
  const std::size_t size = change.bytes ? change.bytes->size() : 0;
  bytes.resize(change.bytes ? std::max<std::size_t>(bytes.size(), change.offset + size)
                            : change.offset);
  const std::size_t step = tear == nullptr ? size : sector_bytes;
  for (std::size_t at = 0; at < size; at += step) {
    if (tear != nullptr && (*tear)() % 2 == 0) continue;
    std::memcpy(&bytes[change.offset + at], &(*change.bytes)[at], std::min(step, size - at));
  }
  content.bytes = std::make_shared<std::string>(std::move(bytes));
}

// `survives` is asked about each unsynced change, by a number that counts through all nodes.
DiskImage cut(const DiskImage& image, const std::function<bool(const Node&, unsigned)>& survives,
              std::mt19937_64* chaos = nullptr) {
  DiskImage after{.nodes = {}};
  unsigned number = 0;
  for (const Node& node : image.nodes) {
    std::vector<const Change*> kept;
    for (const Change& change : node.unsynced) {
      if (survives(node, number++)) kept.push_back(&change);
    }
    // Shuffling a directory's changes would split a rename. Losing earlier ones reorders them.
    if (chaos != nullptr && !node.directory) std::shuffle(kept.begin(), kept.end(), *chaos);
    DiskImage::Content content = node.durable;
    for (const Change* change : kept) {
      apply_change(*change, content, chaos != nullptr && (*chaos)() % 3 == 0 ? chaos : nullptr);
    }
    after.nodes.push_back({node.directory, content, content, {}});
  }
  return after;
}

// Runs its transfers when they are reaped, and so needs no thread.
class InlineQueue final : public aio::Queue {
public:
  explicit InlineQueue(aio::Os& os) : os_(os) {}
  void push(const aio::Operation& operation) override { pushed_.push_back(operation); }
  Status submit() override { return {}; }

  Status reap(bool wait, std::vector<aio::Completion>& out) override {
    // One at a time and only when forced: a sync that did not wait for its writes misses them.
    if (!wait || pushed_.empty()) return {};
    out.push_back(os_.transfer(pushed_.back()));
    pushed_.pop_back();
    return {};
  }

private:
  aio::Os& os_;
  std::vector<aio::Operation> pushed_;
};

} // namespace

DiskImage DiskImage::settled() const {
  return cut(*this, [](const Node&, unsigned) { return true; });
}

std::vector<DiskImage> DiskImage::after_power_cuts(unsigned random_count,
                                                   std::uint64_t seed) const {
  std::vector<DiskImage> images{settled()};
  std::size_t change_count = 0;
  for (const Node& node : nodes) change_count += node.unsynced.size();
  if (change_count == 0) return images;

  images.push_back(cut(*this, [](const Node&, unsigned) { return false; }));
  images.push_back(cut(*this, [](const Node& node, unsigned) { return node.directory; }));
  for (unsigned chosen = 0; chosen < change_count; ++chosen) {
    images.push_back(cut(*this, [&](const Node&, unsigned number) { return number == chosen; }));
    images.push_back(cut(*this, [&](const Node&, unsigned number) { return number != chosen; }));
  }
  std::mt19937_64 chaos(seed);
  for (unsigned i = 0; i < random_count; ++i) {
    const unsigned quarters = 1 + i % 3;
    const auto survives = [&](const Node&, unsigned) { return chaos() % 4 < quarters; };
    images.push_back(cut(*this, survives, &chaos));
  }
  return images;
}

DiskImage SimulatedDisk::image() const {
  const std::lock_guard lock(mutex_);
  return image_;
}

unsigned SimulatedDisk::version() const {
  const std::lock_guard lock(mutex_);
  return version_;
}

bool SimulatedDisk::has_unsynced(const Path& path) const {
  const std::lock_guard lock(mutex_);
  // A file that was renamed while open is not found under its first name.
  const std::size_t node = find(path);
  return node == no_node || !image_.nodes[node].unsynced.empty();
}

std::size_t SimulatedDisk::find(const Path& path) const {
  std::size_t node = 0;
  for (const Path& part : path) {
    if (part.empty() || part == "." || part.has_root_path()) continue;
    const DiskImage::Entries& entries = image_.nodes[node].cached.entries;
    const auto entry = entries.find(part.string());
    if (entry == entries.end()) return no_node;
    node = entry->second;
  }
  return node;
}

aio::FileStatus SimulatedDisk::status_of_node(std::size_t node) const {
  return {.type = image_.nodes[node].directory ? aio::FileType::directory : aio::FileType::regular,
          .size_bytes = image_.nodes[node].cached.bytes->size(),
          .inode = node + 1};
}

void SimulatedDisk::change(std::size_t node, Change change) {
  apply_change(change, image_.nodes[node].cached, nullptr);
  image_.nodes[node].unsynced.push_back(std::move(change));
  ++version_;
}

void SimulatedDisk::make_durable(std::size_t node) {
  image_.nodes[node].durable = image_.nodes[node].cached;
  image_.nodes[node].unsynced.clear();
  ++version_;
}

Status SimulatedDisk::add_name(const Path& path, std::size_t node, const char* call) {
  const std::size_t parent = find(path.parent_path());
  if (node == no_node || parent == no_node || !image_.nodes[parent].directory) return missing(call);
  if (find(path) != no_node) return taken(call);
  change(parent, {.entries = {{path.filename().string(), node}}});
  return {};
}

Status SimulatedDisk::add_node(const Path& path, bool directory, const char* call) {
  image_.nodes.push_back({.directory = directory});
  return add_name(path, image_.nodes.size() - 1, call);
}

Status SimulatedDisk::remove_name(const Path& path, bool directory, const char* call) {
  const std::size_t node = find(path);
  if (node == no_node) return missing(call);
  if (image_.nodes[node].directory != directory) return {Cause::other, EISDIR, call};
  if (!image_.nodes[node].cached.entries.empty()) return taken(call);
  change(find(path.parent_path()), {.entries = {{path.filename().string(), no_node}}});
  return {};
}

Status SimulatedDisk::make_queue(Backend, unsigned, std::unique_ptr<aio::Queue>& out) {
  out = std::make_unique<InlineQueue>(*this);
  return {};
}

Status SimulatedDisk::open(const Path& path, aio::Access access, bool, Handle& out, Status&) {
  const std::lock_guard lock(mutex_);
  if (access == aio::Access::create) {
    if (const Status added = add_node(path, false, "open"); !added.ok()) return added;
  }
  const std::size_t node = find(path);
  if (node == no_node) return missing("open");
  out = next_handle_++;
  handles_[out] = node;
  return {};
}

aio::Completion SimulatedDisk::transfer(const aio::Operation& operation) {
  const std::lock_guard lock(mutex_);
  const std::size_t node = handles_.at(operation.handle);
  char* data = reinterpret_cast<char*>(operation.data);
  if (operation.direction == aio::Direction::write) {
    change(node, {operation.offset, std::make_shared<std::string>(data, operation.size_bytes)});
    return {operation.tag, {.call = "write"}, operation.size_bytes};
  }
  const std::string& bytes = *image_.nodes[node].cached.bytes;
  const std::size_t done =
      bytes.copy(data, operation.size_bytes, std::min<std::size_t>(operation.offset, bytes.size()));
  return {operation.tag, {.call = "read"}, static_cast<std::uint32_t>(done)};
}

Status SimulatedDisk::allocate(Handle handle, std::uint64_t size_bytes) {
  const std::lock_guard lock(mutex_);
  const std::size_t node = handles_.at(handle);
  if (size_bytes > status_of_node(node).size_bytes) change(node, {size_bytes});
  return {};
}

Status SimulatedDisk::resize(Handle handle, std::uint64_t size_bytes) {
  const std::lock_guard lock(mutex_);
  const std::size_t node = handles_.at(handle);
  if (size_bytes != status_of_node(node).size_bytes) change(node, {size_bytes});
  return {};
}

Status SimulatedDisk::try_lock(Handle handle) {
  const std::lock_guard lock(mutex_);
  Handle& holder = locks_[handles_.at(handle)];
  if (holder != handle && handles_.contains(holder)) return {Cause::locked, EAGAIN, "lock"};
  holder = handle;
  return {};
}

Status SimulatedDisk::status(Handle handle, aio::FileStatus& out) {
  const std::lock_guard lock(mutex_);
  out = status_of_node(handles_.at(handle));
  return {};
}

Status SimulatedDisk::sync(Handle handle) {
  const std::lock_guard lock(mutex_);
  make_durable(handles_.at(handle));
  return {};
}

Status SimulatedDisk::close(Handle handle) {
  const std::lock_guard lock(mutex_);
  return handles_.erase(handle) == 1 ? Status{} : Status{Cause::other, EBADF, "close"};
}

Status SimulatedDisk::status(const Path& path, bool, aio::FileStatus& out) {
  const std::lock_guard lock(mutex_);
  const std::size_t node = find(path);
  if (node == no_node) return missing("stat");
  out = status_of_node(node);
  return {};
}

Status SimulatedDisk::volume_status(const Path&, aio::VolumeStatus& out) {
  out = {.free_bytes = std::uint64_t{1} << 40};
  return {};
}

Status SimulatedDisk::list(const Path& directory, std::vector<std::string>& names) {
  const std::lock_guard lock(mutex_);
  const std::size_t node = find(directory);
  if (node == no_node || !image_.nodes[node].directory) return missing("list");
  names.clear();
  for (const auto& entry : image_.nodes[node].cached.entries) names.push_back(entry.first);
  return {};
}

Status SimulatedDisk::make_directory(const Path& path) {
  const std::lock_guard lock(mutex_);
  return add_node(path, true, "mkdir");
}

Status SimulatedDisk::rename(const Path& from, const Path& to, bool replace) {
  const std::lock_guard lock(mutex_);
  const std::size_t node = find(from);
  const std::size_t source = find(from.parent_path());
  const std::size_t target = find(to.parent_path());
  if (node == no_node || target == no_node) return missing("rename");
  if (const std::size_t old = find(to); old != no_node) {
    if (!replace || !image_.nodes[old].cached.entries.empty()) return taken("rename");
  }
  DiskImage::Entries removal{{from.filename().string(), no_node}};
  DiskImage::Entries addition{{to.filename().string(), node}};
  if (source == target) {
    addition.merge(removal);
  } else {
    change(source, {.entries = removal});
  }
  change(target, {.entries = addition});
  return {};
}

Status SimulatedDisk::link(const Path& from, const Path& to) {
  const std::lock_guard lock(mutex_);
  return add_name(to, find(from), "link");
}

Status SimulatedDisk::remove(const Path& path) {
  const std::lock_guard lock(mutex_);
  return remove_name(path, false, "unlink");
}

Status SimulatedDisk::remove_directory(const Path& path) {
  const std::lock_guard lock(mutex_);
  return remove_name(path, true, "rmdir");
}

Status SimulatedDisk::sync_directory(const Path& path) {
  const std::lock_guard lock(mutex_);
  const std::size_t node = find(path);
  if (node == no_node) return missing("open");
  make_durable(node);
  return {};
}

} // namespace dscheckpoint::testing
