// Writing an object in one request, and learning from it how the server treats checksums and
// conditions. Servers differ in both, and ignore in silence what they do not implement.
#include "store/s3/s3_bucket.hpp"

#include "base/failure.hpp"
#include "format/crc32.hpp"
#include "store/s3/encodings.hpp"

namespace dscheckpoint::store::s3 {
namespace {

std::string without_quotes(std::string etag) {
  std::erase(etag, '"');
  return etag;
}

// Another thread may have got further meanwhile.
void advance(std::atomic<UploadCheck>& known, UploadCheck found) {
  for (UploadCheck seen = known; seen < found && !known.compare_exchange_weak(seen, found);) {}
}

} // namespace

Headers checksum_header(UploadCheck check, std::span<const std::byte> bytes) {
  if (check == UploadCheck::compare) return {};
  if (check == UploadCheck::md5 || check == UploadCheck::try_md5) {
    return {{"content-md5", base64(bucket::md5_of(bytes))}};
  }
  const std::uint32_t crc = format::crc_share(bytes, 0);
  std::string big_endian;
  for (const unsigned shift : {24U, 16U, 8U, 0U}) big_endian += static_cast<char>(crc >> shift);
  return {{"x-amz-checksum-crc32", base64(big_endian)}};
}

std::optional<std::string> S3Bucket::put(const std::string& key, std::span<const std::byte> bytes,
                                         const bucket::Condition& condition, Patience patience) {
  return bucket::put_until_intact(*this, key, bytes, condition, patience, client_.most_attempts(),
                                  [&](const bucket::Condition& required) {
                                    return put_in_known_spelling(key, bytes, required, patience);
                                  });
}

std::optional<S3Bucket::Stored> S3Bucket::put_in_known_spelling(const std::string& key,
                                                                std::span<const std::byte> bytes,
                                                                const bucket::Condition& condition,
                                                                Patience patience) {
  const auto put_if = [&](const Headers& conditions) {
    return put_with_checksum(key, bytes, conditions, patience);
  };
  if (!condition) return put_if({});
  if (condition->empty()) return put_if({{"if-none-match", "*"}});
  const Headers quoted{{"if-match", *condition}};
  const Headers bare{{"if-match", without_quotes(*condition)}};
  std::atomic<EtagSpelling>& spelling = knowledge().etag_spelling;
  if (spelling != EtagSpelling::unknown) {
    return put_if(spelling == EtagSpelling::bare ? bare : quoted);
  }
  if (std::optional<Stored> stored = put_if(quoted)) {
    spelling = EtagSpelling::quoted;
    return stored;
  }
  // Only a right ETag is tried without its quotes, since another server might ignore it then.
  if (head(key, 1, patience).value_or(Head{}).etag != *condition) return std::nullopt;
  std::optional<Stored> stored = put_if(bare);
  if (stored) spelling = EtagSpelling::bare;
  return stored;
}

// A trial is the caller's own put with a wrong checksum. So it needs no key of its own that could
// be left behind, and a server that ignores the checksum stores the right bytes.
std::optional<S3Bucket::Stored> S3Bucket::put_with_checksum(const std::string& key,
                                                            std::span<const std::byte> bytes,
                                                            const Headers& conditions,
                                                            Patience patience) {
  Request request{.operation = "PutObject", .method = "PUT", .key = key, .body = bytes};
  if (!conditions.empty()) request.answers = {404, 412, 501};
  std::atomic<UploadCheck>& known = knowledge().upload_check;
  for (UploadCheck check = known;;) {
    // A server may skip its check for an empty body, which cannot be damaged anyway.
    request.is_trial = check < UploadCheck::compare && !bytes.empty();
    if (request.is_trial) {
      request.headers = checksum_header(check, bytes);
      char& digit = request.headers.begin()->second.front();
      digit = digit == 'A' ? 'B' : 'A';
    } else {
      request.headers =
          checksum_header(check < UploadCheck::compare ? UploadCheck::md5 : check, bytes);
    }
    request.headers.insert(conditions.begin(), conditions.end());
    const Reply reply = send(request, patience);
    const bool is_crc = check == UploadCheck::try_crc32;
    const UploadCheck next = is_crc ? UploadCheck::try_md5 : UploadCheck::compare;
    if (reply.status / 100 == 2) {
      if (request.is_trial) advance(known, next);
      if (check == UploadCheck::compare) advance(known, check);
      const std::string etag = reply.header("etag");
      return Stored{etag, check > UploadCheck::compare || bucket::is_md5_of(etag, bytes)};
    }
    if (reply.status == 404 || reply.status == 412) return std::nullopt;
    if (!request.is_trial) refuse_conditions(key, "it does not implement them");
    // Any other refusal may mean that the server does not take this kind of checksum. That is
    // recorded only once a put has succeeded without it.
    check = !reply.is_checksum_mismatch() ? next : is_crc ? UploadCheck::crc32 : UploadCheck::md5;
    if (reply.is_checksum_mismatch()) advance(known, check);
  }
}

ServerHabits S3Bucket::habits() const {
  ServerHabits found;
  if (knowledge().etag_spelling == EtagSpelling::bare) {
    found.conditions = "the server needs If-Match without quotes";
  }
  const UploadCheck check = knowledge().upload_check;
  found.checks_uploads = check > UploadCheck::compare;
  if (found.checks_uploads) {
    found.uploads = text("the server refuses an upload with a wrong {}",
                         check == UploadCheck::crc32 ? "CRC-32" : "MD5");
  } else if (check == UploadCheck::compare) {
    found.uploads = text("the server checks no checksum; {}", bucket::compared_uploads);
  }
  return found;
}

} // namespace dscheckpoint::store::s3
