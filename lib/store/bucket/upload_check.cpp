#include "store/bucket/upload_check.hpp"

#include "aio/sha.hpp"
#include "base/failure.hpp"
#include "format/crc32.hpp"

#include <algorithm>
#include <deque>
#include <future>

namespace dscheckpoint::store::bucket {
namespace {

[[noreturn]] void fail_damaged_upload(const Bucket& bucket, const char* operation,
                                      const std::string& key) {
  throw Error(Fault{.kind = ErrorKind::io,
                    .cause = "the server has stored other bytes than it was sent",
                    .operation = operation,
                    .path = bucket.url_of(key),
                    .advice = "Try again. If it recurs, use an endpoint with TLS, and check the "
                              "network and the server's memory"});
}

// If another writer has replaced the object already, these bytes no longer matter.
bool is_stored_intact(Bucket& bucket, const std::string& key, const std::string& etag,
                      std::span<const std::byte> bytes, Patience patience) {
  const std::optional<Head> found = bucket.head(key, bytes.size() + 1, patience);
  if (!found || (!etag.empty() && found->etag != etag)) return true;
  return std::ranges::equal(bytes_of(found->start), bytes);
}

} // namespace

std::string md5_of(std::span<const std::byte> bytes) {
  return aio::sha_of(aio::Sha::md5, [&](const aio::HashInput& add) { add(bytes); });
}

// An ETag need not be an MD5, as on Azure or in an encrypted bucket.
bool is_md5_of(std::string etag, std::span<const std::byte> bytes) {
  constexpr std::size_t md5_digits = 32;
  std::erase(etag, '"');
  for (char& digit : etag) {
    if (digit >= 'A' && digit <= 'F') digit = static_cast<char>(digit - 'A' + 'a');
  }
  return aio::has_sha() && etag.size() == md5_digits && etag == hex_text(md5_of(bytes));
}

std::optional<std::string>
put_until_intact(Bucket& bucket, const std::string& key, std::span<const std::byte> bytes,
                 Condition condition, Patience patience, unsigned most_attempts,
                 const std::function<std::optional<StoredPut>(const Condition&)>& put_once) {
  for (unsigned attempts = 1;; ++attempts) {
    const std::optional<StoredPut> stored = put_once(condition);
    if (!stored) return std::nullopt;
    if (stored->is_checked || bytes.empty() ||
        is_stored_intact(bucket, key, stored->etag, bytes, patience)) {
      return stored->etag;
    }
    if (attempts >= most_attempts) fail_damaged_upload(bucket, "PutObject", key);
    bucket.context().record([](Statistics& statistics) { ++statistics.retries; });
    if (condition) condition = stored->etag;
  }
}

UncheckedRange::UncheckedRange(std::uint64_t start, std::span<const std::byte> bytes)
    : offset(start), size_bytes(bytes.size()), crc32(format::crc_share(bytes, 0)) {}

void read_back(Bucket& bucket, const std::string& key, const std::vector<UncheckedRange>& ranges,
               Patience patience) {
  constexpr std::size_t most_at_once = 4;
  if (ranges.empty()) return;
  const std::string etag = bucket.head(key, 1, patience).value_or(Head{}).etag;
  std::atomic<bool> stop{false};
  const auto check = [&](const UncheckedRange& range) {
    std::vector<std::byte> stored(range.size_bytes);
    if (etag.empty() || !bucket.read(key, etag, range.offset, stored, {.stop = &stop}) ||
        format::crc_share(stored, 0) != range.crc32) {
      fail_damaged_upload(bucket, "UploadPart", key);
    }
  };
  std::deque<std::future<void>> checks;
  try {
    for (auto next = ranges.begin(); next != ranges.end() || !checks.empty(); checks.pop_front()) {
      while (next != ranges.end() && checks.size() < most_at_once) {
        checks.push_back(std::async(std::launch::async, check, *next++));
      }
      do {
        bucket.heed(patience);
      } while (checks.front().wait_for(aio::report_interval) != std::future_status::ready);
      checks.front().get();
    }
  } catch (...) {
    stop = true;
    throw;
  }
}

} // namespace dscheckpoint::store::bucket
