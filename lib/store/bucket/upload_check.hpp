// Catches damage to an upload that the server has not checked against a checksum. The upload's ETag
// must then be its MD5, or else its bytes are read back.
#pragma once

#include "store/bucket/bucket.hpp"

namespace dscheckpoint::store::bucket {

// What `doctor` says about a bucket whose uploads are checked in this way.
inline constexpr std::string_view compared_uploads =
    "uploads are compared with their ETags, or else read back";

std::string md5_of(std::span<const std::byte> bytes);
bool is_md5_of(std::string etag, std::span<const std::byte> bytes);

struct StoredPut {
  std::string etag;
  bool is_checked; // the server or the ETag has shown that the bytes arrived intact
};

// Implements Bucket::put() over `put_once`, which returns nothing if its condition does not hold.
// An object that arrives damaged is replaced, up to `most_attempts` times.
std::optional<std::string>
put_until_intact(Bucket& bucket, const std::string& key, std::span<const std::byte> bytes,
                 Condition condition, Patience patience, unsigned most_attempts,
                 const std::function<std::optional<StoredPut>(const Condition&)>& put_once);

// A range of a multipart upload that nothing has checked yet.
struct UncheckedRange {
  UncheckedRange(std::uint64_t start, std::span<const std::byte> bytes);

  std::uint64_t offset;
  std::size_t size_bytes;
  std::uint32_t crc32;
};

// Reads these ranges of a finished upload. Their bytes are no longer at hand, so damage throws.
void read_back(Bucket& bucket, const std::string& key, const std::vector<UncheckedRange>& ranges,
               Patience patience);

} // namespace dscheckpoint::store::bucket
