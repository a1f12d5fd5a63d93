#include "store/s3/folder.hpp"

#include "base/failure.hpp"
#include "format/crc32.hpp"

#include <algorithm>
#include <charconv>
#include <future>

namespace dscheckpoint::store::s3 {
namespace {

constexpr std::size_t most_key_bytes = 1024;

std::optional<std::uint64_t> whole_number(std::string_view digits) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  return error == std::errc() && end == digits.end() ? std::optional(value) : std::nullopt;
}

// Without both dates an object counts as new, so that nothing is cleared away on a guess.
std::chrono::seconds age_in(const Reply& reply, std::optional<std::time_t> modified) {
  const std::optional<std::time_t> now = parse_http_date(reply.header("date"));
  return std::chrono::seconds(now && modified ? *now - *modified : 0);
}

// In base64, for the server to check: a body is not signed, and may travel without TLS.
std::string crc_of(std::span<const std::byte> bytes) {
  constexpr std::string_view digits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const std::uint64_t bits = std::uint64_t{format::crc_share(bytes, 0)} << 4U;
  std::string out;
  for (int shift = 30; shift >= 0; shift -= 6) out += digits[(bits >> shift) % 64];
  return out + "==";
}

std::string range_header(std::uint64_t offset, std::uint64_t size_bytes) {
  return text("Range: bytes={}-{}", offset, offset + size_bytes - 1);
}

} // namespace

UrlParts split_url(const Path& url) {
  const std::string spelling = to_utf8(url);
  const std::size_t end = spelling.find("://");
  const std::string rest = spelling.substr(end + 3);
  return {spelling.substr(0, end), rest.substr(0, rest.find('/')), rest};
}

Folder::Folder(aio::Context& context, const Place& url) : url_(url) {
  const auto [scheme, bucket, rest] = split_url(url);
  if (rest.size() > bucket.size()) prefix_ = rest.substr(bucket.size() + 1) + "/";
  client_ = &context.kept<Client>(scheme + "://" + bucket, context, scheme, bucket);
}

Folder Folder::inner(std::string_view name) const {
  return Folder(context(), path_of(name)).with(patience_);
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

Reply Folder::send(const Request& request) const {
  Reply reply = client_->send(request, patience_);
  context().record([&](Statistics& statistics) {
    ++statistics.transfers;
    statistics.bytes_written += request.body.size();
    statistics.bytes_read += reply.filled_bytes + reply.body.size();
  });
  return reply;
}

bool Folder::is_empty() const {
  const Reply reply = send({.operation = "ListObjectsV2",
                            .method = "GET",
                            .query = {{"list-type", "2"},
                                      {"encoding-type", "url"},
                                      {"max-keys", "1"},
                                      {"prefix", key_of("")}},
                            .result = "ListBucketResult"});
  if (std::ranges::count(reply.xml.children, "Contents", &Element::name) > 0) return false;
  return reply.xml.of("IsTruncated") != "true" || list(true).empty(); // a page may be empty
}

std::vector<Entry> Folder::list(bool deep) const {
  Request request{.operation = "ListObjectsV2",
                  .method = "GET",
                  .query = {{"list-type", "2"}, {"encoding-type", "url"}, {"prefix", key_of("")}},
                  .result = "ListBucketResult"};
  if (!deep) request.query["delimiter"] = "/";
  std::vector<Entry> entries;
  for (std::set<std::string> tokens;;) {
    Reply reply = send(request);
    const bool encoded = reply.xml.of("EncodingType") == "url";
    for (const Element& item : reply.xml.children) {
      const bool is_folder = item.name == "CommonPrefixes";
      if (!is_folder && item.name != "Contents") continue;
      std::string key = item.of(is_folder ? "Prefix" : "Key");
      if (encoded) key = percent_decode(key);
      if (!key.starts_with(prefix_)) reply.failure = "the listing has a key from elsewhere";
      if (!reply.failure.empty()) client_->reject(request, reply);
      key.erase(0, prefix_.size());
      if (is_folder && key.ends_with('/')) key.pop_back();
      if (key.empty() || key.ends_with('/')) continue; // what a console makes for a new folder
      entries.push_back({key, is_folder, whole_number(item.of("Size")).value_or(0),
                         age_in(reply, parse_iso_date(item.of("LastModified")))});
    }
    if (reply.xml.of("IsTruncated") != "true") break;
    const std::string& token = request.query["continuation-token"] =
        reply.xml.of("NextContinuationToken");
    if (token.empty() || !tokens.insert(token).second) {
      reply.failure = "the listing does not move on";
      client_->reject(request, reply);
    }
  }
  std::ranges::sort(entries, {}, &Entry::name);
  return entries;
}

std::optional<Head> Folder::head(std::string_view name, std::uint64_t most_bytes) const {
  Request request{.operation = "GetObject",
                  .method = "GET",
                  .key = key_of(name),
                  .headers = {range_header(0, most_bytes)},
                  .most_bytes = most_bytes,
                  .answers = {404, 416}};
  Reply reply = send(request);
  if (reply.status == 416) { // an empty object has no range
    request.headers.clear();
    request.answers = {404};
    reply = send(request);
  }
  if (reply.status == 404) return std::nullopt;
  const std::string range = reply.header("content-range");
  const std::optional<std::uint64_t> size =
      reply.status == 206 ? whole_number(range.substr(range.find('/') + 1)) : reply.body.size();
  if (!size || reply.header("etag").empty() || reply.body.size() < std::min(*size, most_bytes)) {
    reply.failure = "the reply lacks the object's size, its ETag or its bytes";
    client_->reject(request, reply);
  }
  return Head{size.value_or(0), reply.header("etag"),
              age_in(reply, parse_http_date(reply.header("last-modified"))), std::move(reply.body)};
}

void Folder::read(std::string_view name, const std::string& etag, std::uint64_t offset,
                  std::span<std::byte> out) const {
  const Reply reply = send({.operation = "GetObject",
                            .method = "GET",
                            .key = key_of(name),
                            .headers = {range_header(offset, out.size()), "If-Match: " + etag},
                            .into = out,
                            .answers = {404, 412}});
  if (reply.status / 100 == 2) return;
  throw Error(Fault{.kind = ErrorKind::incomplete,
                    .cause = "it was replaced or deleted while it was being read",
                    .operation = "GetObject",
                    .path = to_utf8(path_of(name)),
                    .advice = "Try again"});
}

Request Folder::put_request(std::string_view name, std::span<const std::byte> bytes) const {
  return {.operation = "PutObject",
          .method = "PUT",
          .key = key_of(name),
          .headers = {"x-amz-checksum-crc32: " + crc_of(bytes)},
          .body = bytes};
}

void Folder::put(std::string_view name, std::span<const std::byte> bytes) const {
  send(put_request(name, bytes));
}

std::optional<std::string> Folder::put_if(std::string_view name, std::string_view bytes,
                                          const std::string& etag) const {
  Request request = put_request(name, bytes_of(bytes));
  if (client_->settings().single_writer) {
    if (head(name).value_or(Head{}).etag == etag) return send(request).header("etag");
  } else {
    request.headers.push_back(etag.empty() ? "If-None-Match: *" : "If-Match: " + etag);
    request.answers = {404, 412};
    const Reply reply = send(request);
    if (reply.status / 100 == 2) return reply.header("etag");
  }
  const std::optional<Head> found = head(name, bytes.size() + 1);
  return found && found->start == bytes ? std::optional(found->etag) : std::nullopt;
}

bool Folder::honours_conditions(std::string_view name, std::string_view bytes) const {
  const auto is_refused = [&](const char* condition) {
    Request request = put_request(name, bytes_of(bytes));
    request.headers.emplace_back(condition);
    request.answers = {412, 501};
    return send(request).status == 412;
  };
  return is_refused("If-None-Match: *") &&
         is_refused("If-Match: \"00000000000000000000000000000000\"");
}

bool Folder::copy(const Folder& from, std::string_view original, std::string_view name) const {
  const std::string source = from.client_->bucket() + "/" + from.key_of(original);
  return send({.operation = "CopyObject",
               .method = "PUT",
               .key = key_of(name),
               .headers = {"x-amz-copy-source: /" + percent_encode(source, true)},
               .result = "CopyObjectResult",
               .answers = {404}})
             .status != 404;
}

void Folder::remove(std::string_view name) const {
  send({.operation = "DeleteObject", .method = "DELETE", .key = key_of(name), .answers = {404}});
}

// DeleteObjects would need an MD5 on most servers, so these go side by side instead.
void Folder::remove_all(const std::vector<std::string>& names) const {
  constexpr std::size_t most_at_once = 16;
  const Folder elsewhere =
      patience_.kind == Patience::Kind::usual ? with(Patience::Kind::steady) : *this;
  std::atomic<std::size_t> next{0};
  const auto work = [&](const Folder& folder) {
    try {
      for (std::size_t index = next++; index < names.size(); index = next++)
        folder.remove(names[index]);
    } catch (...) {
      next = names.size();
      throw;
    }
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min(names.size(), most_at_once)) {
    helpers.push_back(std::async(std::launch::async, work, elsewhere));
  }
  work(*this);
  for (std::future<void>& helper : helpers) helper.get();
}

std::string Folder::begin_upload(std::string_view name) const {
  return send({.operation = "CreateMultipartUpload",
               .method = "POST",
               .key = key_of(name),
               .query = {{"uploads", ""}},
               .headers = {"x-amz-checksum-algorithm: CRC32"},
               .result = "InitiateMultipartUploadResult"})
      .xml.of("UploadId");
}

std::string Folder::put_part(std::string_view name, const std::string& upload, std::size_t number,
                             std::span<const std::byte> bytes) const {
  Request request = put_request(name, bytes);
  request.operation = "UploadPart";
  request.query = {{"partNumber", std::to_string(number)}, {"uploadId", upload}};
  const std::string& checksum = request.headers.front();
  return text(
      "<Part><PartNumber>{}</PartNumber><ETag>{}</ETag><ChecksumCRC32>{}</ChecksumCRC32></Part>",
      number, escape_xml(send(request).header("etag")), checksum.substr(checksum.find(' ') + 1));
}

void Folder::complete_upload(std::string_view name, const std::string& upload,
                             const std::string& parts, std::uint64_t size_bytes) const {
  const std::string body = text("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", parts);
  const Request request{.operation = "CompleteMultipartUpload",
                        .method = "POST",
                        .key = key_of(name),
                        .query = {{"uploadId", upload}},
                        .body = bytes_of(body),
                        .result = "CompleteMultipartUploadResult",
                        .answers = {404}};
  const Reply reply = send(request);
  if (reply.status != 404) return;
  // An attempt whose reply was lost may have completed it. Nobody else writes to this name.
  if (head(name).value_or(Head{}).size_bytes != size_bytes) client_->reject(request, reply);
}

void Folder::abort_upload(std::string_view name, const std::string& upload) const {
  send({.operation = "AbortMultipartUpload",
        .method = "DELETE",
        .key = key_of(name),
        .query = {{"uploadId", upload}},
        .answers = {404}});
}

} // namespace dscheckpoint::store::s3
