#include "store/bucket/folder.hpp"

#include "aio/side_by_side.hpp"
#include "base/failure.hpp"

#include <algorithm>
#include <thread>

namespace dscheckpoint::store::bucket {
namespace {

constexpr std::size_t most_key_bytes = 1024;

struct OpenBucket {
  OpenBucket(Opener opener, aio::Context& context, const UrlParts& url)
      : bucket(opener(context, url.scheme, url.bucket)) {}

  std::unique_ptr<Bucket> bucket;
};

} // namespace

UrlParts split_url(const Path& url) {
  const std::string spelling = to_utf8(url);
  const std::size_t end = spelling.find("://");
  const std::string rest = spelling.substr(end + 3);
  return {spelling.substr(0, end), rest.substr(0, rest.find('/')), rest};
}

Folder::Folder(aio::Context& context, const Place& url, Opener opener)
    : opener_(opener), url_(url) {
  const UrlParts parts = split_url(url);
  if (parts.rest.size() > parts.bucket.size()) {
    prefix_ = parts.rest.substr(parts.bucket.size() + 1) + "/";
  }
  bucket_ = context.kept<OpenBucket>(parts.scheme + "://" + parts.bucket, opener, context, parts)
                .bucket.get();
}

Folder Folder::at(const Place& url) const {
  return Folder(context(), url, opener_).with(patience_);
}

Folder Folder::with(Patience patience) const {
  Folder other = *this;
  other.patience_ = patience;
  return other;
}

std::string Folder::key_of(std::string_view name) const {
  check_limit("the length of an S3 key", prefix_.size() + name.size(), most_key_bytes);
  return prefix_ + std::string(name);
}

std::string Folder::note_key_of(std::string_view name) const {
  return key_of(text("{}{}", name, upload_suffix));
}

bool Folder::is_empty() const { return bucket_->list(key_of(""), Listing::any, patience_).empty(); }

std::vector<Entry> Folder::list(bool deep) const {
  std::vector<Entry> entries =
      bucket_->list(key_of(""), deep ? Listing::deep : Listing::shallow, patience_);
  // A web console makes such keys for a new folder.
  std::erase_if(entries,
                [](const Entry& entry) { return entry.name.empty() || entry.name.ends_with('/'); });
  std::ranges::sort(entries, {}, &Entry::name);
  return entries;
}

std::optional<Head> Folder::head(std::string_view name, std::uint64_t most_bytes) const {
  return bucket_->head(key_of(name), most_bytes, patience_);
}

void Folder::read(std::string_view name, const std::string& etag, std::uint64_t offset,
                  std::span<std::byte> out) const {
  if (bucket_->read(key_of(name), etag, offset, out, patience_)) return;
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = "it was replaced or deleted while it was being read",
                    .operation = "GetObject",
                    .path = to_utf8(path_of(name)),
                    .advice = "Try again"});
}

void Folder::put(std::string_view name, std::span<const std::byte> bytes) const {
  bucket_->put(key_of(name), bytes, std::nullopt, patience_);
}

std::optional<std::string> Folder::put_if(std::string_view name, std::string_view bytes,
                                          const std::string& etag) const {
  const bool is_checked_here = settings().single_writer;
  if (!is_checked_here || head(name).value_or(Head{}).etag == etag) {
    const Condition condition = is_checked_here ? Condition() : Condition(etag);
    if (auto stored = bucket_->put(key_of(name), bytes_of(bytes), condition, patience_))
      return stored;
  }
  const std::optional<Head> found = head(name, bytes.size() + 1);
  return found && found->start == bytes ? std::optional(found->etag) : std::nullopt;
}

void Folder::create_testing_conditions(std::string_view name,
                                       const std::function<std::string()>& content) const {
  const std::string key = key_of(name);
  const std::optional<std::string> etag = put_if(name, content(), "");
  if (!etag) bucket_->refuse_conditions(key, "it rejects a right If-None-Match");
  // The right ETag comes first: a driver learns from it how the server wants ETags spelt, and the
  // wrong one must be tried in that spelling.
  if (!put_if(name, content(), *etag))
    bucket_->refuse_conditions(key, "it rejects a right If-Match");
  const auto accepts = [&](const std::string& wrong) {
    return bucket_->put(key, bytes_of(content()), wrong, patience_).has_value();
  };
  if (accepts("")) bucket_->refuse_conditions(key, "it accepts a wrong If-None-Match");
  if (accepts("\"00000000000000000000000000000000\"")) {
    bucket_->refuse_conditions(key, "it accepts a wrong If-Match");
  }
}

std::shared_ptr<ObjectWriter> Folder::upload(std::string_view name, WriteHints hints) const {
  return bucket_->upload(key_of(name), note_key_of(name), std::move(hints), patience_);
}

bool Folder::copy(const Folder& from, std::string_view original, std::string_view name,
                  std::string_view noted_as) const {
  const std::optional<Head> found = from.head(original);
  return found && bucket_->copy(*from.bucket_, from.key_of(original), *found, key_of(name),
                                note_key_of(noted_as.empty() ? name : noted_as), patience_);
}

void Folder::abort_upload(std::string_view note_name) const {
  const std::string note = head(note_name, 4096).value_or(Head{}).start;
  note_name.remove_suffix(upload_suffix.size());
  if (!note.empty()) bucket_->abort_upload(note, key_of(note_name), patience_);
}

void Folder::remove(std::string_view name) const { bucket_->remove(key_of(name), patience_); }

// S3's DeleteObjects would need an MD5 on most servers, so these go side by side instead.
void Folder::remove_all(const std::vector<std::string>& names) const {
  for_each(names.size(), [&](const Folder& own, std::size_t index) { own.remove(names[index]); });
}

void Folder::for_each(std::size_t count,
                      const std::function<void(const Folder&, std::size_t)>& work) const {
  // Only the caller's thread may look for its signals.
  const Folder elsewhere =
      patience_.kind == Patience::Kind::usual ? with(Patience::Kind::steady) : *this;
  const std::thread::id caller = std::this_thread::get_id();
  aio::side_by_side(
      count,
      [&](std::size_t index) {
        work(std::this_thread::get_id() == caller ? *this : elsewhere, index);
      },
      1);
}

} // namespace dscheckpoint::store::bucket
