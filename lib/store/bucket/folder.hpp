// The keys below one prefix of a Bucket.
#pragma once

#include "base/text.hpp"
#include "store/bucket/bucket.hpp"

namespace dscheckpoint::store::bucket {

// While a multipart upload is open, an object named as the save's own with this ending holds its
// ID. That is how an abandoned upload is found: MinIO lists uploads only for a whole key, and AWS
// only with one more permission.
inline constexpr std::string_view upload_suffix = ".upload";

struct UrlParts {
  std::string scheme;
  std::string bucket;
  std::string rest; // the bucket and the key
};

UrlParts split_url(const Path& url);

// A Folder is cheap to copy, and must not outlive its context.
class Folder {
public:
  Folder(aio::Context& context, const Place& url, Opener opener);

  [[nodiscard]] Bucket& bucket() const { return *bucket_; }
  [[nodiscard]] aio::Context& context() const { return bucket_->context(); }
  [[nodiscard]] const Settings& settings() const { return bucket_->settings(); }
  [[nodiscard]] const Place& path() const { return url_; }
  [[nodiscard]] Place path_of(std::string_view name) const { return url_ / from_utf8(name); }
  [[nodiscard]] Folder inner(std::string_view name) const { return at(path_of(name)); }
  [[nodiscard]] Folder at(const Place& url) const; // which must have the same scheme
  [[nodiscard]] Folder with(Patience patience) const;
  [[nodiscard]] Folder with(Patience::Kind kind) const { return with(Patience{kind}); }

  [[nodiscard]] bool is_empty() const;
  // Sorted by name. With `deep`, it has the objects of inner folders in place of those folders.
  [[nodiscard]] std::vector<Entry> list(bool deep = false) const;
  [[nodiscard]] std::optional<Head> head(std::string_view name, std::uint64_t most_bytes = 1) const;
  // Throws ErrorKind::incomplete if that version is gone.
  void read(std::string_view name, const std::string& etag, std::uint64_t offset,
            std::span<std::byte> out) const;

  void put(std::string_view name, std::span<const std::byte> bytes) const;
  // Replaces the version `etag`, or with an empty one creates the object. Returns the new ETag, or
  // nothing if another writer was first. Equal bytes that are there already count as ours, since a
  // repeated request meets its own first attempt.
  [[nodiscard]] std::optional<std::string> put_if(std::string_view name, std::string_view bytes,
                                                  const std::string& etag) const;
  // Creates an object, and refuses a server that accepts a wrong condition or rejects a right one.
  // `content` must give other bytes at each call.
  void create_testing_conditions(std::string_view name,
                                 const std::function<std::string()>& content) const;
  [[nodiscard]] std::shared_ptr<ObjectWriter> upload(std::string_view name, WriteHints hints) const;
  // Returns false if the original is missing. A copy that takes several requests keeps its note
  // under `noted_as`, by default the new name.
  [[nodiscard]] bool copy(const Folder& from, std::string_view original, std::string_view name,
                          std::string_view noted_as = {}) const;
  void abort_upload(std::string_view note_name) const;
  void remove(std::string_view name) const;
  void remove_all(const std::vector<std::string>& names) const;
  // Calls `work` with each index below `count`, on several threads at once.
  void for_each(std::size_t count,
                const std::function<void(const Folder&, std::size_t)>& work) const;

private:
  [[nodiscard]] std::string key_of(std::string_view name) const;
  [[nodiscard]] std::string note_key_of(std::string_view name) const;

  Opener opener_;
  Bucket* bucket_;
  Place url_;
  std::string prefix_; // empty, or with a final slash
  Patience patience_;
};

} // namespace dscheckpoint::store::bucket
