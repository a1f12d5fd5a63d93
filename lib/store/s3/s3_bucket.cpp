#include "store/s3/s3_bucket.hpp"

#include "base/failure.hpp"
#include "format/crc32.hpp"
#include "store/s3/encodings.hpp"

#include <algorithm>
#include <charconv>

namespace dscheckpoint::store::s3 {
namespace {

std::optional<std::uint64_t> whole_number(std::string_view digits) {
  std::uint64_t value = 0;
  const char* last = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data(), last, value);
  return error == std::errc() && end == last ? std::optional(value) : std::nullopt;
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

Headers::value_type range_header(std::uint64_t offset, std::uint64_t size_bytes) {
  return {"range", text("bytes={}-{}", offset, offset + size_bytes - 1)};
}

Request put_request(const std::string& key, std::span<const std::byte> bytes) {
  return {.operation = "PutObject",
          .method = "PUT",
          .key = key,
          .headers = {{"x-amz-checksum-crc32", crc_of(bytes)}},
          .body = bytes};
}

} // namespace

Reply S3Bucket::send(const Request& request, Patience patience) {
  Reply reply = client_.send(request, patience);
  count_transfer(request.body.size(), reply.filled_bytes + reply.body.size());
  return reply;
}

std::vector<bucket::Entry> S3Bucket::list(const std::string& prefix, bucket::Listing listing,
                                          Patience patience) {
  using bucket::Listing;
  Request request{.operation = "ListObjectsV2",
                  .method = "GET",
                  .query = {{"list-type", "2"}, {"encoding-type", "url"}, {"prefix", prefix}},
                  .result = "ListBucketResult"};
  if (listing == Listing::shallow) request.query["delimiter"] = "/";
  if (listing == Listing::any) request.query["max-keys"] = "1";
  std::vector<bucket::Entry> entries;
  for (std::set<std::string> tokens;;) {
    Reply reply = send(request, patience);
    const bool encoded = reply.xml.of("EncodingType") == "url";
    for (const Element& item : reply.xml.children) {
      const bool is_folder = item.name == "CommonPrefixes";
      if (!is_folder && item.name != "Contents") continue;
      std::string key = item.of(is_folder ? "Prefix" : "Key");
      if (encoded) key = percent_decode(key);
      if (!key.starts_with(prefix)) reply.failure = "the listing has a key from elsewhere";
      if (!reply.failure.empty()) client_.reject(request, reply);
      key.erase(0, prefix.size());
      if (is_folder && key.ends_with('/')) key.pop_back();
      entries.push_back({key, is_folder, whole_number(item.of("Size")).value_or(0),
                         age_in(reply, parse_iso_date(item.of("LastModified")))});
    }
    // A page may be empty although more follow.
    if (reply.xml.of("IsTruncated") != "true" || (listing == Listing::any && !entries.empty())) {
      return entries;
    }
    const std::string& token = request.query["continuation-token"] =
        reply.xml.of("NextContinuationToken");
    if (token.empty() || !tokens.insert(token).second) {
      reply.failure = "the listing does not move on";
      client_.reject(request, reply);
    }
  }
}

// It sends a GET, as the reply to a HEAD gives no cause for a failure.
std::optional<Head> S3Bucket::head(const std::string& key, std::uint64_t most_bytes,
                                   Patience patience) {
  Request request{.operation = "GetObject",
                  .method = "GET",
                  .key = key,
                  .headers = {range_header(0, most_bytes)},
                  .most_bytes = most_bytes,
                  .answers = {404, 416}};
  Reply reply = send(request, patience);
  if (reply.status == 416) { // an empty object has no range
    request.headers.clear();
    request.answers = {404};
    reply = send(request, patience);
  }
  if (reply.status == 404) return std::nullopt;
  const std::string range = reply.header("content-range");
  const std::optional<std::uint64_t> size =
      reply.status == 206 ? whole_number(range.substr(range.find('/') + 1)) : reply.body.size();
  if (!size || reply.header("etag").empty() || reply.body.size() < std::min(*size, most_bytes)) {
    reply.failure = "the reply lacks the object's size, its ETag or its bytes";
    client_.reject(request, reply);
  }
  return Head{size.value_or(0), reply.header("etag"),
              age_in(reply, parse_http_date(reply.header("last-modified"))), std::move(reply.body)};
}

bool S3Bucket::read(const std::string& key, const std::string& etag, std::uint64_t offset,
                    std::span<std::byte> out, Patience patience) {
  const Request request{.operation = "GetObject",
                        .method = "GET",
                        .key = key,
                        .headers = {range_header(offset, out.size()), {"if-match", etag}},
                        .into = out,
                        .answers = {404, 412}};
  return send(request, patience).status / 100 == 2;
}

std::optional<std::string> S3Bucket::put(const std::string& key, std::span<const std::byte> bytes,
                                         const bucket::Condition& condition, Patience patience) {
  Request request = put_request(key, bytes);
  if (condition) {
    request.headers[condition->empty() ? "if-none-match" : "if-match"] =
        condition->empty() ? "*" : *condition;
    request.answers = {404, 412, 501};
  }
  const Reply reply = send(request, patience);
  if (reply.status == 501) refuse_conditions(key, "it does not implement them");
  return reply.status / 100 == 2 ? std::optional(reply.header("etag")) : std::nullopt;
}

bool S3Bucket::copy(Bucket& from, const std::string& from_key, const Head& original,
                    const std::string& key, const std::string& note_key, Patience patience) {
  constexpr std::uint64_t most_copied_bytes = std::uint64_t{5} << 30;
  if (original.size_bytes > most_copied_bytes) {
    return Bucket::copy(from, from_key, original, key, note_key, patience);
  }
  const Request request{
      .operation = "CopyObject",
      .method = "PUT",
      .key = key,
      .headers = {{"x-amz-copy-source", "/" + percent_encode(from.name() + "/" + from_key, true)}},
      .result = "CopyObjectResult",
      .answers = {404}};
  return send(request, patience).status != 404;
}

void S3Bucket::remove(const std::string& key, Patience patience) {
  send({.operation = "DeleteObject", .method = "DELETE", .key = key, .answers = {404}}, patience);
}

std::string S3Bucket::begin_multipart(const std::string& key, Patience patience) {
  const Request request{.operation = "CreateMultipartUpload",
                        .method = "POST",
                        .key = key,
                        .query = {{"uploads", ""}},
                        .headers = {{"x-amz-checksum-algorithm", "CRC32"}},
                        .result = "InitiateMultipartUploadResult"};
  return send(request, patience).xml.of("UploadId");
}

std::string S3Bucket::put_part(const std::string& key, const std::string& upload,
                               std::size_t number, std::span<const std::byte> bytes,
                               Patience patience) {
  Request request = put_request(key, bytes);
  request.operation = "UploadPart";
  request.query = {{"partNumber", std::to_string(number)}, {"uploadId", upload}};
  const std::string& checksum = request.headers.begin()->second;
  return text(
      "<Part><PartNumber>{}</PartNumber><ETag>{}</ETag><ChecksumCRC32>{}</ChecksumCRC32></Part>",
      number, escape_xml(send(request, patience).header("etag")), checksum);
}

void S3Bucket::complete_multipart(const std::string& key, const std::string& upload,
                                  const std::string& parts, std::uint64_t size_bytes,
                                  Patience patience) {
  const std::string body = text("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", parts);
  const Request request{.operation = "CompleteMultipartUpload",
                        .method = "POST",
                        .key = key,
                        .query = {{"uploadId", upload}},
                        .body = bytes_of(body),
                        .result = "CompleteMultipartUploadResult",
                        .answers = {404}};
  const Reply reply = send(request, patience);
  if (reply.status != 404) return;
  // An attempt whose reply was lost may have completed it. Nobody else writes to this name.
  if (head(key, 1, patience).value_or(Head{}).size_bytes != size_bytes)
    client_.reject(request, reply);
}

// A note is the upload's ID, and then, if its key is not `key`, a line with its name in that
// folder.
void S3Bucket::abort_upload(const std::string& note, const std::string& key, Patience patience) {
  const std::size_t end = note.find('\n');
  send({.operation = "AbortMultipartUpload",
        .method = "DELETE",
        .key = end == note.npos ? key : key.substr(0, key.rfind('/') + 1) + note.substr(end + 1),
        .query = {{"uploadId", note.substr(0, end)}},
        .answers = {404}},
       patience);
}

std::unique_ptr<bucket::Bucket> open_bucket(aio::Context& context, const std::string& scheme,
                                            const std::string& name) {
  return std::make_unique<S3Bucket>(context, scheme, name);
}

} // namespace dscheckpoint::store::s3
