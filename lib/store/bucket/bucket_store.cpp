#include "store/bucket/bucket_store.hpp"

#include "base/failure.hpp"
#include "base/secrets.hpp"
#include "dscheckpoint/limits.hpp"
#include "store/bucket/board.hpp"
#include "store/bucket/bucket_transaction.hpp"
#include "store/bucket/clearing.hpp"
#include "store/bucket/download.hpp"
#include "store/bucket/publishing.hpp"
#include "store/saves.hpp"

#include <algorithm>
#include <cerrno>

namespace dscheckpoint::store::bucket {
namespace {

class BucketStore final : public Store {
public:
  explicit BucketStore(Folder folder) : folder_(std::move(folder)) {}

  Presence presence() override { return folder_.is_empty() ? Presence::absent : Presence::present; }

  void check_present() override {
    if (!folder_.is_empty()) return;
    throw Error(Fault{.kind = ErrorKind::io,
                      .cause = "no key starts with this path and a slash",
                      .operation = "open",
                      .path = to_utf8(folder_.path()),
                      .os_code = ENOENT,
                      .advice = "Check the path"});
  }

  std::vector<std::string> list() override {
    std::vector<std::string> names;
    for (Entry& entry : folder_.list()) names.push_back(std::move(entry.name));
    names.erase(std::unique(names.begin(), names.end()), names.end()); // a key may be a prefix too
    return names;
  }

  std::vector<std::string> list_places() override {
    std::vector<std::string> names;
    for (Entry& entry : folder_.list()) {
      if (entry.is_folder) names.push_back(std::move(entry.name));
    }
    return names;
  }

  std::optional<ObjectStatus> status(std::string_view name) override {
    const std::optional<Head> head = folder_.head(name);
    return head ? std::optional(status_of(*head)) : std::nullopt;
  }

  // A listing gives 1,000 sizes for a request. It is no snapshot, so what it lacks is asked for.
  std::vector<std::optional<std::uint64_t>> sizes(const std::vector<std::string>& names) override {
    constexpr std::size_t most_unlisted = 4;
    if (names.size() <= most_unlisted) return Store::sizes(names);
    std::map<std::string, std::uint64_t> listed;
    for (Entry& entry : folder_.list()) {
      if (!entry.is_folder) listed.emplace(std::move(entry.name), entry.size_bytes);
    }
    std::vector<std::optional<std::uint64_t>> found(names.size());
    std::vector<std::size_t> unlisted;
    for (std::size_t i = 0; i < names.size(); ++i) {
      const auto entry = listed.find(names[i]);
      entry == listed.end() ? unlisted.push_back(i) : void(found[i] = entry->second);
    }
    folder_.for_each(unlisted.size(), [&](const Folder& own, std::size_t i) {
      if (const auto head = own.head(names[unlisted[i]])) found[unlisted[i]] = head->size_bytes;
    });
    return found;
  }

  std::shared_ptr<Object> open(std::string_view name, ReadHints hints) override {
    return open_download(folder_, name, hints);
  }

  std::unique_ptr<Channel> make_channel(unsigned depth, std::size_t buffer_bytes) override {
    return make_download_channel(folder_.context(), depth, buffer_bytes);
  }

  [[nodiscard]] std::size_t joined_read_bytes() const override { return std::size_t{4} << 20; }

  std::shared_ptr<ObjectWriter> create(std::string_view name, WriteHints hints) override {
    return folder_.upload(name, std::move(hints));
  }

  void promote(std::string_view draft, std::string_view name, bool replace) override {
    if (replace) {
      if (!folder_.copy(folder_, draft, name))
        reject(ErrorKind::io, draft, "it has just been removed");
    } else { // a copy takes no condition, so the bytes pass through here
      const std::optional<Head> head = folder_.head(draft, limits::max_manifest_bytes);
      if (!head) reject(ErrorKind::io, draft, "it has just been removed");
      check_limit("the size of a manifest", head->size_bytes, limits::max_manifest_bytes);
      if (!folder_.put_if(name, head->start, ""))
        reject(ErrorKind::exists, name, "it has just been written");
    }
    remove(draft);
  }

  void remove(std::string_view name) override {
    tidying(folder_.context(), [&] { folder_.with(Patience::Kind::clearing).remove(name); });
  }

  void persist() override {}
  void with_place(const std::function<void()>& work) override { work(); }

private:
  [[noreturn]] void reject(ErrorKind kind, std::string_view name, std::string cause) const {
    throw Error(Fault{.kind = kind,
                      .cause = std::move(cause),
                      .operation = "replace",
                      .path = to_utf8(folder_.path_of(name)),
                      .advice = "Try again when nothing else writes there"});
  }

  Folder folder_;
};

class BucketCommits final : public Commits {
public:
  explicit BucketCommits(Folder folder) : folder_(std::move(folder)) {}

  std::unique_ptr<Transaction> begin(const Call& call, bool overwrite) override {
    return begin_transaction(folder_, call, overwrite);
  }

  std::unique_ptr<Transaction> join(const Call& /*call*/, std::string id) override {
    return join_transaction(folder_, std::move(id));
  }

  [[nodiscard]] ServerHabits habits() const override { return folder_.bucket().habits(); }

  std::unique_ptr<NoteBoard> make_board(const Call& call) override {
    return make_bucket_board(folder_, call);
  }

  void publish(const Manifest& committed) override {
    publish_files(folder_, committed,
                  [&] { return other_movers(folder_, folder_.list(), committed.id).empty(); });
  }

  std::vector<SaveTrace> saves() override {
    std::vector<SaveTrace> traces;
    for (const auto& [id, remains] : sort_by_save(folder_.list())) {
      const std::optional<Marker> marker = read_marker(folder_, id);
      if (!marker && remains.data.empty()) continue;
      const bool running = marker && marker->is_alive();
      traces.push_back({id, running, !marker, text("{} {}", running, marker.has_value())});
    }
    return traces;
  }

  void delete_checkpoint() override { bucket::delete_checkpoint(folder_); }
  void move_unchecked(const Place& to) override { move_objects(folder_, folder_.at(to)); }
  void delete_unchecked() override { delete_objects(folder_); }

  void collect_saves(Collection& collection) override {
    tidying(folder_.context(),
            [&] { clear_abandoned(folder_, folder_.list(), collection, Clearer::other); });
  }

  void collect_leftover(std::string_view name, Collection& collection) override {
    collect_board(folder_, name, collection);
  }

private:
  Folder folder_;
};

} // namespace

void check_url(const Path& url) {
  const auto [scheme, bucket, rest] = split_url(url);
  const auto is_allowed = [](unsigned char each) {
    return std::isalnum(each) != 0 || each == '-' || each == '.' || each == '_';
  };
  // The URL is not shown, as what stands in the bucket's place may be a password.
  if (bucket.empty() || !std::ranges::all_of(bucket, is_allowed)) {
    refuse("the path is a URL, which must be {}://BUCKET/KEY, with only letters, digits, dots, "
           "hyphens and underscores in BUCKET, and no credentials",
           scheme);
  }
  if (has_secret_query(rest)) {
    refuse("the path is a signed URL. Give {}://BUCKET/KEY without the query, and put the "
           "credentials in the environment or a profile",
           scheme);
  }
  if (!is_utf8(rest) || rest.find('\0') != rest.npos) {
    refuse("the key {} is not UTF-8, or holds a NUL", quote(rest));
  }
  // Servers and proxies disagree on what these mean.
  for (const char* part : {"//", "/./", "/../"}) {
    if ((rest.ends_with('/') ? rest : rest + "/").find(part) == rest.npos) continue;
    refuse("the key in {} has an empty, . or .. part", quote(to_utf8(url)));
  }
}

Driver driver_of(Opener opener) {
  return {[opener](aio::Context& context, const Place& url) {
            return std::make_unique<BucketStore>(Folder(context, url, opener));
          },
          [opener](aio::Context& context, const Place& url) {
            return std::make_unique<BucketCommits>(Folder(context, url, opener));
          }};
}

} // namespace dscheckpoint::store::bucket
