// S3's operations, on the keys below one prefix.
#pragma once

#include "base/text.hpp"
#include "store/object.hpp"
#include "store/s3/client.hpp"

namespace dscheckpoint::store::s3 {

// An object's facts, and its first bytes.
struct Head {
  std::uint64_t size_bytes = 0;
  std::string etag;
  std::chrono::seconds age{}; // by the server's clock alone
  std::string start;
};

struct Entry {
  std::string name;
  bool is_folder = false;
  std::uint64_t size_bytes = 0;
  std::chrono::seconds age{};
};

struct UrlParts {
  std::string scheme;
  std::string bucket;
  std::string rest; // the bucket and the key
};

UrlParts split_url(const Path& url);

// It is cheap to copy, and does not outlive its context.
class Folder {
public:
  Folder(aio::Context& context, const Place& url);

  [[nodiscard]] Client& client() const { return *client_; }
  [[nodiscard]] aio::Context& context() const { return client_->context(); }
  [[nodiscard]] const Place& path() const { return url_; }
  [[nodiscard]] Place path_of(std::string_view name) const { return url_ / from_utf8(name); }
  [[nodiscard]] Folder inner(std::string_view name) const;
  [[nodiscard]] Folder with(Patience patience) const;
  [[nodiscard]] Folder with(Patience::Kind kind) const { return with(Patience{kind}); }

  [[nodiscard]] bool is_empty() const;
  // Sorted by name. With `deep`, it has the objects of inner folders in place of those folders.
  [[nodiscard]] std::vector<Entry> list(bool deep = false) const;
  // None if it is missing. It is a GET, as the reply to a HEAD gives no cause for a failure.
  [[nodiscard]] std::optional<Head> head(std::string_view name, std::uint64_t most_bytes = 1) const;
  // Throws ErrorKind::incomplete if that version is gone.
  void read(std::string_view name, const std::string& etag, std::uint64_t offset,
            std::span<std::byte> out) const;

  void put(std::string_view name, std::span<const std::byte> bytes) const;
  // Replaces the version `etag`, or with an empty one creates the object. Returns the new ETag, or
  // none if another writer was first. Equal bytes that are there already count as ours, since a
  // repeated request meets its own first attempt.
  [[nodiscard]] std::optional<std::string> put_if(std::string_view name, std::string_view bytes,
                                                  const std::string& etag) const;
  // Whether the server refuses both kinds of conditional write to this object, which exists.
  [[nodiscard]] bool honours_conditions(std::string_view name, std::string_view bytes) const;
  // Within the server, up to 5 GiB. Returns false if the original is missing.
  [[nodiscard]] bool copy(const Folder& from, std::string_view original,
                          std::string_view name) const;
  void remove(std::string_view name) const;
  void remove_all(const std::vector<std::string>& names) const;

  [[nodiscard]] std::string begin_upload(std::string_view name) const; // returns its ID
  // Returns the part's entry in the list that completes the upload.
  [[nodiscard]] std::string put_part(std::string_view name, const std::string& upload,
                                     std::size_t number, std::span<const std::byte> bytes) const;
  void complete_upload(std::string_view name, const std::string& upload, const std::string& parts,
                       std::uint64_t size_bytes) const;
  void abort_upload(std::string_view name, const std::string& upload) const;

private:
  [[nodiscard]] std::string key_of(std::string_view name) const;
  Reply send(const Request& request) const; // NOLINT(*-nodiscard)
  [[nodiscard]] Request put_request(std::string_view name, std::span<const std::byte> bytes) const;

  Client* client_;
  Place url_;
  std::string prefix_; // empty, or with a final slash
  Patience patience_;
};

} // namespace dscheckpoint::store::s3
