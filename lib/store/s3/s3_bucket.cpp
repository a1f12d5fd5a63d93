#include "store/s3/s3_bucket.hpp"

#include "base/failure.hpp"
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

Headers::value_type range_header(std::uint64_t offset, std::uint64_t size_bytes) {
  return {"range", text("bytes={}-{}", offset, offset + size_bytes - 1)};
}

} // namespace

Reply S3Bucket::send(const Request& request, Patience patience) {
  Reply reply = client_.send(request, patience);
  count_transfer(request.body.size(), reply.filled_bytes + reply.body.size());
  return reply;
}

void S3Bucket::reject(const Request& request, Reply reply, std::string failure) const {
  reply.failure = std::move(failure);
  client_.reject(request, reply);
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
      if (!key.starts_with(prefix)) reject(request, reply, "the listing has a key from elsewhere");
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
      reject(request, reply, "the listing does not move on");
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
    reject(request, reply, "the reply lacks the object's size, its ETag or its bytes");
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

void S3Bucket::remove(const std::string& key, Patience patience) {
  send({.operation = "DeleteObject", .method = "DELETE", .key = key, .answers = {404}}, patience);
}

std::unique_ptr<bucket::Bucket> open_bucket(aio::Context& context, const std::string& scheme,
                                            const std::string& name) {
  return std::make_unique<S3Bucket>(context, scheme, name);
}

} // namespace dscheckpoint::store::s3
