#include "unit/memory_store.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/aio.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "store/saves.hpp"
#include "unit/memory_board.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint::testing {
namespace memory {
namespace {

using store::Path;
using Bytes = std::shared_ptr<const std::string>;

struct Bucket {
  std::mutex mutex;
  std::map<std::string, Bytes> objects;
  std::set<std::string> running; // the IDs of saves

  static std::string key(const Path& path) {
    std::string spelling = to_utf8(path);
    std::ranges::replace(spelling, '\\', '/');
    return spelling;
  }
  Bytes get(const Path& path) {
    const std::lock_guard lock(mutex);
    const auto found = objects.find(key(path));
    return found == objects.end() ? nullptr : found->second;
  }
  void put(const Path& path, const Bytes& bytes, bool replace) {
    const std::lock_guard lock(mutex);
    if (!replace && objects.contains(key(path))) fail(ErrorKind::exists, "the key is taken");
    objects[key(path)] = bytes;
  }
  void erase(const Path& path) {
    const std::lock_guard lock(mutex);
    objects.erase(key(path));
  }
  std::vector<std::string> list(const Path& place) {
    const std::lock_guard lock(mutex);
    const std::string prefix = key(place) + "/";
    std::set<std::string> names;
    for (auto at = objects.lower_bound(prefix); at != objects.end(); ++at) {
      if (!at->first.starts_with(prefix)) break;
      const std::string below = at->first.substr(prefix.size());
      names.insert(below.substr(0, below.find('/')));
    }
    return {names.begin(), names.end()};
  }
  bool is_running(const std::string& id) {
    const std::lock_guard lock(mutex);
    return running.contains(id);
  }
  void set_running(const std::string& id, bool now) {
    const std::lock_guard lock(mutex);
    now ? void(running.insert(id)) : void(running.erase(id));
  }
};

Bucket& bucket() {
  static Bucket shared;
  return shared;
}

store::ObjectStatus status_of(const Bytes& bytes) {
  return {true, bytes->size(), std::to_string(std::hash<std::string>()(*bytes))};
}

class MemoryObject final : public store::Object {
public:
  MemoryObject(Path path, Bytes bytes)
      : path_(std::move(path)), bytes_(std::move(bytes)), status_(status_of(bytes_)) {}

  [[nodiscard]] const Path& path() const override { return path_; }
  [[nodiscard]] const store::ObjectStatus& status() const override { return status_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override {
    if (offset + out.size() > bytes_->size()) malformed("the range is past the object's end");
    std::ranges::copy(bytes_of(*bytes_).subspan(offset, out.size()), out.begin());
  }

private:
  Path path_;
  Bytes bytes_;
  store::ObjectStatus status_;
};

class MemoryWriter final : public store::ObjectWriter {
public:
  explicit MemoryWriter(Path path) : path_(std::move(path)) {}

  std::uint64_t append(std::span<const std::byte> bytes, const OnPlaced& on_placed) override {
    const std::lock_guard lock(mutex_);
    on_placed(content_.size());
    content_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    return content_.size() - bytes.size();
  }
  void finish() override { bucket().put(path_, std::make_shared<std::string>(content_), false); }

private:
  Path path_;
  std::mutex mutex_;
  std::string content_;
};

// It has one transfer in flight, which is done at once and told at the next call.
class MemoryChannel final : public store::Channel {
public:
  explicit MemoryChannel(std::size_t buffer_bytes) : buffer_(buffer_bytes) {}

  std::span<std::byte> acquire() override {
    drain();
    return buffer_.bytes();
  }
  void read(const std::shared_ptr<store::Object>& object, std::uint64_t offset,
            std::span<std::byte> bytes, Callback callback) override {
    outcome_ = {bytes};
    callback_ = std::move(callback);
    try {
      object->read(offset, bytes);
    } catch (const Error& error) {
      outcome_.fault = error.fault();
    }
  }
  void drain() override {
    if (callback_) std::exchange(callback_, {})(outcome_);
  }

private:
  aio::Buffer buffer_;
  Outcome outcome_;
  Callback callback_;
};

Path marker_of(const Path& place, const std::string& id) {
  return place / format::marker_name(id, format::Role::pending);
}

// The marker goes last.
void remove_save(const Path& place, const std::string& id) {
  for (const std::string& name : bucket().list(place)) {
    if (name.starts_with(id) && place / name != marker_of(place, id)) bucket().erase(place / name);
  }
  bucket().erase(marker_of(place, id));
}

class MemoryTransaction final : public store::Transaction {
public:
  MemoryTransaction(aio::Context& context, Path place, std::string id, bool leads)
      : context_(context), place_(std::move(place)), id_(std::move(id)), leads_(leads) {
    if (!leads) return;
    bucket().set_running(id_, true);
    bucket().put(marker_of(place_, id_), std::make_shared<std::string>(), false);
  }
  MemoryTransaction(const MemoryTransaction&) = delete;
  MemoryTransaction& operator=(const MemoryTransaction&) = delete;
  ~MemoryTransaction() override {
    if (leads_) bucket().set_running(id_, false);
    if (keep_) return;
    if (leads_) remove_save(place_, id_);
    for (const Path& path : made_) bucket().erase(path);
  }

  [[nodiscard]] const std::string& id() const override { return id_; }
  [[nodiscard]] store::Traits traits() const override { return {.in_memory = true}; }

  std::shared_ptr<store::ObjectWriter> create(std::string_view name, store::WriteHints) override {
    return std::make_shared<MemoryWriter>(claim(name));
  }
  bool clone(const store::Place& original, std::string_view name) override {
    const Bytes bytes = bucket().get(original);
    if (bytes) bucket().put(claim(name), bytes, false);
    if (!bytes) context_.note_fallback("the original is not in the bucket");
    return bytes != nullptr;
  }
  void discard(std::string_view name) override { bucket().erase(place_ / name); }
  void persist() override {}
  void hand_over() noexcept override { keep_ = true; }

  void stage(std::string_view manifest, bool /*read_back*/) override { manifest_ = manifest; }
  void commit(bool replace) override {
    if (!bucket().get(marker_of(place_, id_))) fail(ErrorKind::io, "the save's marker is gone");
    bucket().put(place_ / format::manifest_name, std::make_shared<std::string>(manifest_), replace);
    keep_ = true;
    bucket().erase(marker_of(place_, id_));
    for (const auto& [id, files] : store::list_saves(context_, store::Place(place_))) {
      if (id != id_ && !(files.has_marker() && bucket().is_running(id))) remove_save(place_, id);
    }
  }

private:
  Path claim(std::string_view name) {
    const std::lock_guard lock(mutex_);
    return made_.emplace_back(place_ / name);
  }

  aio::Context& context_;
  Path place_;
  std::string id_;
  bool leads_;
  bool keep_ = false;
  std::string manifest_;
  std::mutex mutex_;
  std::vector<Path> made_;
};

class MemoryStore final : public store::Store {
public:
  explicit MemoryStore(Path place) : place_(std::move(place)) {}

  store::Presence presence() override {
    return list().empty() ? store::Presence::absent : store::Presence::present;
  }
  void check_present() override {}
  std::vector<std::string> list() override { return bucket().list(place_); }
  std::optional<store::ObjectStatus> status(std::string_view name) override {
    const Bytes bytes = bucket().get(place_ / name);
    return bytes ? std::optional(status_of(bytes)) : std::nullopt;
  }
  std::shared_ptr<store::Object> open(std::string_view name, store::ReadHints) override {
    const Bytes bytes = bucket().get(place_ / name);
    return bytes ? std::make_shared<MemoryObject>(place_ / name, bytes) : nullptr;
  }
  std::unique_ptr<store::Channel> make_channel(unsigned, std::size_t buffer_bytes) override {
    return std::make_unique<MemoryChannel>(buffer_bytes);
  }

  [[nodiscard]] std::size_t joined_read_bytes() const override { return 12 << 10; }

  std::shared_ptr<store::ObjectWriter> create(std::string_view name, store::WriteHints) override {
    return std::make_shared<MemoryWriter>(place_ / name);
  }
  void promote(std::string_view draft, std::string_view name, bool replace) override {
    bucket().put(place_ / name, bucket().get(place_ / draft), replace);
    remove(draft);
  }
  void remove(std::string_view name) override { bucket().erase(place_ / name); }
  void persist() override {}
  void with_place(const std::function<void()>& work) override { work(); }

private:
  Path place_;
};

class MemoryCommits final : public store::Commits {
public:
  MemoryCommits(aio::Context& context, const store::Place& place)
      : context_(context), place_(place), objects_(place) {}

  std::unique_ptr<store::Transaction> begin(const store::Call& call, bool overwrite) override {
    if (!overwrite && objects_.status(format::manifest_name))
      fail(ErrorKind::exists, "the place is taken");
    store::Collection abandoned;
    if (!call.resumes) collect_saves(abandoned);
    return std::make_unique<MemoryTransaction>(context_, place_, store::new_id(), true);
  }

  std::unique_ptr<store::Transaction> join(const store::Call&, std::string id) override {
    return std::make_unique<MemoryTransaction>(context_, place_, std::move(id), false);
  }

  std::unique_ptr<store::NoteBoard> make_board(const store::Call& call) override {
    return make_memory_board(place_ / format::rendezvous_name(call.job_id, call.serial), call);
  }

  std::vector<store::SaveTrace> saves() override {
    std::vector<store::SaveTrace> traces;
    for (const auto& [id, files] : store::list_saves(context_, place_)) {
      const bool running = files.pending && bucket().is_running(id);
      traces.push_back({id, running, !files.pending, files.pending ? "pending" : "committed"});
    }
    return traces;
  }

  void delete_checkpoint() override {
    const std::vector<store::SaveTrace> traces = saves();
    for (const store::SaveTrace& save : traces) {
      bucket().put(marker_of(place_, save.id), std::make_shared<std::string>(), true);
    }
    objects_.remove(format::manifest_name);
    for (const store::SaveTrace& save : traces) remove_save(place_, save.id);
  }

  void collect_saves(store::Collection& collection) override {
    for (const store::SaveTrace& save : saves()) {
      if (save.running || save.committed) continue;
      for (const std::string& name : objects_.list()) {
        if (!name.starts_with(save.id)) continue;
        collection.garbage.files.push_back(place_ / name);
        collection.garbage.size_bytes +=
            objects_.status(name).value_or(store::ObjectStatus{}).size_bytes;
      }
      if (!collection.dry_run) remove_save(place_, save.id);
    }
  }

  void collect_leftover(std::string_view, store::Collection&) override {} // it leaves none

private:
  aio::Context& context_;
  store::Place place_;
  MemoryStore objects_;
};

} // namespace
} // namespace memory

std::filesystem::path new_memory_place() {
  static unsigned count = 0;
  if (count == 0) {
    store::serve("memory", {[](aio::Context&, const store::Place& place) {
                              return std::make_unique<memory::MemoryStore>(place);
                            },
                            [](aio::Context& context, const store::Place& place) {
                              return std::make_unique<memory::MemoryCommits>(context, place);
                            }});
  }
  return text("memory://bucket/{}", ++count);
}

} // namespace dscheckpoint::testing
