// One multipart upload, which is aborted unless it is completed.
#pragma once

#include "store/s3/s3_bucket.hpp"

namespace dscheckpoint::store::s3 {

struct Part {
  std::size_t number = 0; // the first is 1
  std::string etag;
  std::string crc32; // in base64, if the server checks CRCs
  // For a part that neither the server nor its ETag has vouched for. It is read back at the end.
  std::optional<bucket::UncheckedRange> unchecked;
};

// Several threads may put or copy parts at once. They must have ended before the destructor runs.
class Multipart {
public:
  Multipart(S3Bucket& bucket, std::string key, std::string note_key)
      : bucket_(bucket), key_(std::move(key)), note_key_(std::move(note_key)) {}
  Multipart(const Multipart&) = delete;
  Multipart& operator=(const Multipart&) = delete;
  ~Multipart();

  enum class Source { process, server }; // where the parts come from
  // Starts the upload, and stores its ID in the object `note_key`.
  void begin(Source source, Patience patience);
  [[nodiscard]] Part put_part(std::size_t number, std::uint64_t offset,
                              std::span<const std::byte> bytes, Patience patience) const;
  // `source` has the headers that name the original and the range. Returns nothing if the server
  // does not implement UploadPartCopy.
  [[nodiscard]] std::optional<Part> copy_part(std::size_t number, Headers source,
                                              Patience patience) const;
  // `parts` must be in order. Throws if one of them turns out to be damaged.
  void complete(const std::vector<Part>& parts, std::uint64_t size_bytes, Patience patience);

private:
  [[nodiscard]] Request request_for_part(const char* operation, std::size_t number) const;

  S3Bucket& bucket_;
  std::string key_;
  std::string note_key_;
  std::string id_; // empty unless the upload is open
  bool has_note_ = false;
  UploadCheck check_ = UploadCheck::compare;
};

} // namespace dscheckpoint::store::s3
