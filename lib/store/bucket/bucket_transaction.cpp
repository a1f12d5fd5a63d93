#include "store/bucket/bucket_transaction.hpp"

#include "aio/per_process.hpp"
#include "base/failure.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"
#include "format/sealed.hpp"
#include "store/bucket/clearing.hpp"
#include "store/bucket/heartbeat.hpp"
#include "store/bucket/publishing.hpp"
#include "store/manifest.hpp"
#include "store/rival_weights.hpp"
#include "store/saves.hpp"
#include "store/sealed.hpp"

#include <set>
#include <thread>

namespace dscheckpoint::store::bucket {
namespace {

struct Probed {
  std::mutex mutex;
  std::set<std::string> places; // whose servers honour conditions
};

// What every rank does.
class Contribution : public Transaction {
public:
  Contribution(Folder folder, std::string id) : folder_(std::move(folder)), id_(std::move(id)) {}
  Contribution(const Contribution&) = delete;
  Contribution& operator=(const Contribution&) = delete;
  ~Contribution() override {
    if (keep_) return;
    tidying(folder_.context(), [&] { folder_.with(Patience::Kind::clearing).remove_all(made_); });
  }

  [[nodiscard]] const std::string& id() const override { return id_; }
  [[nodiscard]] Traits traits() const override { return {}; }

  std::shared_ptr<ObjectWriter> create(std::string_view name, WriteHints hints) override {
    claim(name);
    return folder_.upload(name, std::move(hints));
  }

  bool clone(const Place& original, std::string_view name) override {
    const bool is_same_service =
        !original.is_local() && split_url(original).scheme == split_url(folder_.path()).scheme;
    if (is_same_service && folder_.bucket().copies_on_server()) {
      claim(name);
      if (folder_.copy(folder_.at(original.parent_path()), to_utf8(original.filename()), name))
        return true;
    }
    folder_.context().note_fallback("the server cannot copy that shard; writing the blocks afresh");
    return false;
  }

  void discard(std::string_view name) override { folder_.remove(name); }
  void persist() override {}
  void hand_over() noexcept override { keep_ = true; }
  void stage(std::string_view /*manifest*/, bool /*read_back*/) override { refuse_leading(); }
  void commit(bool /*replace*/) override { refuse_leading(); }

protected:
  [[nodiscard]] const Folder& folder() const { return folder_; }

private:
  [[noreturn]] static void refuse_leading() { refuse("only rank 0 commits"); }

  void claim(std::string_view name) {
    const std::lock_guard lock(mutex_);
    made_.emplace_back(name);
  }

  Folder folder_;
  std::string id_;
  bool keep_ = false;
  std::mutex mutex_;
  std::vector<std::string> made_;
};

class Lead final : public Contribution {
public:
  Lead(const Folder& folder, Call call) : Contribution(folder, new_id()), call_(std::move(call)) {
    Contribution::hand_over(); // it removes its objects by their ID, with those of the other ranks
  }
  Lead(const Lead&) = delete;
  Lead& operator=(const Lead&) = delete;
  ~Lead() override {
    heartbeat_.reset();
    if (is_marked_ && !may_be_committed_) tidying(folder().context(), [&] { undo(); });
  }

  void start(bool overwrite) {
    const std::vector<Entry> entries = folder().list();
    const bool taken = std::ranges::count(entries, format::manifest_name, &Entry::name) > 0;
    if (taken && !overwrite) refuse_taken("there is a checkpoint already");
    if (taken) note_replaced();
    const Marker running{Marker::State::running, folder().settings().lease};
    is_marked_ = true;
    create_marker(running);
    keep_alive(running);
    Collection abandoned{.spared = {call_.job_id}};
    if (!call_.resumes) clear_abandoned(folder(), entries, abandoned, Clearer::save);
  }

  void hand_over() noexcept override { keeps_data_ = true; }

  void stage(std::string_view manifest, bool read_back) override {
    manifest_ = manifest;
    read_back_ = read_back;
    Manifest decoded = format::decode_manifest(manifest);
    objects_ = format::object_sizes(decoded);
    if (format::requires_sealed_files(manifest)) sealing_ = std::move(decoded);
  }

  void commit(bool replace) override {
    const std::string etag = replace_manifest(replace);
    // The marker is still there, so not even a later commit has taken these objects away.
    const Folder steady = folder().with(Patience::Kind::steady);
    std::optional<std::vector<Entry>> entries;
    tidying(folder().context(), [&] { entries = steady.list(); });
    if (entries) check_objects(*entries);
    if (read_back_) check_manifest(steady, etag);
    const auto clear_earlier = [&] {
      if (!entries) return;
      std::erase_if(*entries, [&](const Entry& entry) { return entry.name == marker_of(id()); });
      Collection abandoned{.spared = {call_.job_id, call_.serial}};
      clear_abandoned(steady, *entries, abandoned, Clearer::save);
      if (replace) clear_replaced(steady, *entries, {id(), etag}, replaced_id_);
    };
    if (!sealing_) {
      return tidying(folder().context(), [&] {
        remove_marker(steady);
        clear_earlier();
      });
    }
    clear_earlier(); // first, as an earlier save can publish nothing once its objects are gone
    publish();
    tidying(folder().context(), [&] { remove_marker(steady); });
  }

private:
  static constexpr unsigned most_tries = 100;

  [[noreturn]] void refuse_taken(std::string cause) const {
    throw Error(Fault{.kind = ErrorKind::exists,
                      .cause = std::move(cause),
                      .operation = "save",
                      .path = to_utf8(folder().path()),
                      .advice = "Choose another path, or ask to overwrite it"});
  }

  [[noreturn]] void fail_fenced(std::string_view sign) const {
    throw Error(Fault{.kind = ErrorKind::io,
                      .cause = text("{}: this save was taken for abandoned, or its objects were "
                                    "removed by something else",
                                    sign),
                      .operation = "commit",
                      .path = to_utf8(folder().path()),
                      .advice = "Save again. If this process is paused or cut off for minutes at a "
                                "time, raise DSCHECKPOINT_S3_LEASE"});
  }

  void keep_alive(const Marker& marker) {
    heartbeat_.emplace(folder(), marker.lease / heartbeats_per_lease,
                       [this, marker](const Folder& own) { update_marker(own, id(), marker); });
  }

  void set_marker(const Marker& marker) {
    heartbeat_.reset();
    if (!update_marker(folder(), id(), marker)) fail_fenced("its marker is dead or gone");
    marker_ = marker;
    if (marker.moves_files) keep_alive(marker);
  }

  void remove_marker(const Folder& own) {
    heartbeat_.reset();
    own.remove(marker_of(id()));
  }

  // The marker is renewed before any deletion, in case this is the save that has been paused.
  void publish_as(const Folder& own, const Manifest& manifest) const {
    publish_files(own, manifest,
                  [&] { return !has_met_lapsed_mover_ && update_marker(own, id(), marker_); });
  }

  void publish() {
    try {
      amending([&] { publish_as(folder(), sealing_.value()); },
               [](Fault& fault) {
                 fault.advice = "The new checkpoint is whole, but its sealed files lack their "
                                "paths. Run `dscheckpoint repair` on it";
               });
    } catch (...) {
      tidying(folder().context(), [&] { remove_marker(folder().with(Patience::Kind::clearing)); });
      throw;
    }
  }

  void note_replaced() {
    const std::string start = folder().head(format::manifest_name, 64).value_or(Head{}).start;
    if (!start.empty() && !start.starts_with(format::manifest_opening) &&
        sort_by_save(folder().list()).empty()) {
      throw Error(Fault{.kind = ErrorKind::exists,
                        .cause = "it is another program's file",
                        .operation = "save",
                        .path = to_utf8(folder().path_of(format::manifest_name)),
                        .advice = "Choose another path"});
    }
    try {
      replaced_id_ = committed_id(folder());
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::usage) throw;
    }
  }

  // A process's first save to a bucket also finds out whether the server honours conditions.
  void create_marker(const Marker& running) const {
    const std::string identity = folder().bucket().identity();
    auto& probed = aio::per_process<Probed>();
    std::unique_lock lock(probed.mutex);
    const bool is_probed = probed.places.contains(identity);
    lock.unlock();
    if (folder().settings().single_writer) {
      folder().context().note_fallback(
          "DSCHECKPOINT_S3_SINGLE_WRITER is set; if two saves race, one may be lost or damaged");
    } else if (!is_probed) {
      folder().create_testing_conditions(marker_of(id()), [&] { return running.encode(); });
      lock.lock();
      probed.places.insert(identity);
      return;
    }
    folder().put(marker_of(id()), bytes_of(running.encode()));
  }

  void check_objects(const std::vector<Entry>& entries) const {
    for (const auto& [name, size_bytes] : objects_) {
      const auto found = std::ranges::lower_bound(entries, name, {}, &Entry::name);
      if (found == entries.end() || found->name != name || found->size_bytes != size_bytes) {
        fail_fenced(text("{} is missing or has the wrong size", name));
      }
    }
  }

  // Only now can it be read back. The old data stays if it is wrong.
  void check_manifest(const Folder& steady, const std::string& etag) const {
    const std::optional<Head> found = steady.head(format::manifest_name, manifest_.size() + 1);
    if (!found || found->etag != etag || found->start == manifest_) return;
    throw Error(Fault{.kind = ErrorKind::damaged,
                      .cause = "the server has stored other bytes than it was sent",
                      .operation = "verify",
                      .path = to_utf8(folder().path_of(format::manifest_name)),
                      .advice = "Save again, to an endpoint with TLS"});
  }

  // Returns the new manifest's ETag.
  std::string replace_manifest(bool replace) {
    try {
      for (unsigned tries = 1;; ++tries) {
        if (const std::optional<std::string> etag = try_to_commit(replace)) return *etag;
        if (!replace || tries == most_tries)
          refuse_taken("another save has just put a checkpoint there");
      }
    } catch (...) {
      if (retracted_ && !may_be_committed_) tidying(folder().context(), [&] { republish(); });
      throw;
    }
  }

  void republish() const {
    const Folder clearing = folder().with(Patience::Kind::clearing);
    if (committed_id(clearing) == retracted_.value().id) publish_as(clearing, retracted_.value());
  }

  // Marks the save as committing, once no other save moves sealed files. A save that finds another
  // steps back for a random time, so that one of the two goes first.
  Marker begin_committing(bool replace) {
    for (unsigned attempts = 1;; ++attempts) {
      const Head old =
          replace ? folder().head(format::manifest_name, format::requires_bytes).value_or(Head{})
                  : Head{};
      replaces_sealed_ = format::requires_sealed_files(old.start);
      const Marker committing{Marker::State::committing, folder().settings().lease, old.etag,
                              sealing_ || replaces_sealed_};
      set_marker(committing);
      const std::vector<Entry> entries = folder().list();
      // Some servers take If-Match on a missing key, and so let a heartbeat bring a marker back.
      check_objects(entries);
      if (!committing.moves_files) return committing;
      const std::vector<Marker> movers = other_movers(folder(), entries, id());
      if (std::ranges::none_of(movers, &Marker::may_move_files)) {
        has_met_lapsed_mover_ = has_met_lapsed_mover_ || !movers.empty();
        return committing;
      }
      set_marker({Marker::State::running, committing.lease});
      const auto end =
          Clock::now() + std::min<Clock::duration>(Bucket::pause_after(attempts),
                                                   committing.lease / heartbeats_per_lease);
      while (Clock::now() < end) {
        std::this_thread::sleep_until(std::min(end, Clock::now() + aio::report_interval));
        folder().context().poll();
      }
    }
  }

  // Returns the manifest's ETag, or nothing if another commit was first.
  std::optional<std::string> try_to_commit(bool replace) {
    const Marker committing = begin_committing(replace);
    const std::string& expected = committing.replaces;
    if (sealing_ && !replace) check_paths_free(folder(), *sealing_);
    std::optional<Stored> old;
    if (replaces_sealed_) old = open_if_sealing(folder().context(), folder().path());
    if (sealing_) check_no_rivals(folder().context(), folder().path(), *sealing_, old);
    if (sealing_ && replace)
      check_no_other_owner(folder().context(), folder().path(), *sealing_, old);
    if (old) {
      retracted_ = std::move(old->manifest);
      retract_files(folder(), *retracted_, [&] { set_marker(committing); });
    }
    may_be_committed_ = true;
    const Folder steady = folder().with(Patience::Kind::steady);
    std::optional<std::string> etag =
        amending([&] { return steady.put_if(format::manifest_name, manifest_, expected); },
                 [](Fault& fault) {
                   fault.advice += ". The commit may have happened: the path holds the old "
                                   "checkpoint or the new one, whole";
                 });
    may_be_committed_ = etag.has_value();
    return etag;
  }

  // Other ranks may still be writing, and data without a marker would pass for a lost checkpoint.
  void undo() const {
    const Folder clearing = folder().with(Patience::Kind::clearing);
    clearing.put(marker_of(id()), bytes_of(Marker().encode()));
    if (keeps_data_) return;
    remove_data(clearing, sort_by_save(clearing.list())[id()]);
    if (call_.size == 1) clearing.remove(marker_of(id()));
  }

  Call call_;
  bool is_marked_ = false;
  bool read_back_ = false;
  bool keeps_data_ = false;
  bool may_be_committed_ = false;
  std::string replaced_id_;
  std::string manifest_;
  std::optional<Manifest> sealing_; // the new manifest, if it has sealed files
  bool replaces_sealed_ = false;
  bool has_met_lapsed_mover_ = false; // see publishing.hpp
  Marker marker_;                     // as set_marker() last wrote it
  std::optional<Manifest> retracted_; // the old manifest, once its files may have left their paths
  std::map<std::string, std::uint64_t> objects_; // their sizes by name
  std::optional<Heartbeat> heartbeat_;
};

} // namespace

std::unique_ptr<Transaction> begin_transaction(const Folder& folder, const Call& call,
                                               bool overwrite) {
  auto lead = std::make_unique<Lead>(folder, call);
  lead->start(overwrite);
  return lead;
}

std::unique_ptr<Transaction> join_transaction(const Folder& folder, std::string id) {
  return std::make_unique<Contribution>(folder, std::move(id));
}

} // namespace dscheckpoint::store::bucket
